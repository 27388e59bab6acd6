groups:
  - name: convserve
    rules:
      - alert: ConvserveDown
        expr: absent(convserve_ready == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No convserve server is ready.

      - alert: ConvserveFailing
        expr: sum by (model) (increase(convserve_images_total{status="INTERNAL"}[5m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} fails on images. The server's log has the cause."

      - alert: ConvserveOverloaded
        expr: >-
          sum by (model) (rate(convserve_requests_total{status=~"RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m]))
          / sum by (model) (rate(convserve_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 5% of {{ $labels.model }}'s requests are refused or late. Add replicas."

      - alert: ConvserveSlow
        expr: >-
          histogram_quantile(0.99, sum by (model, le) (rate(convserve_request_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }}'s p99 is over 1 s."

      - alert: ConvserveBundleRejected
        expr: max(convserve_rejected_bundles) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A version in the repository can't be loaded. The server's log has the cause.

      # A few percent of disagreement is normal. The server samples 1% of the draft's answers, so
      # the minimum of 100 samples takes about 10,000 of them.
      - alert: ConvserveDraftDrifting
        expr: >-
          sum by (model) (increase(convserve_draft_audits_total{outcome="different"}[6h]))
          / (sum by (model) (increase(convserve_draft_audits_total[6h])) >= 100) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            Over 10% of the draft's answers for {{ $labels.model }} differ from the main network's.
            Serve it with --precision fast, or export it again on recent images.
