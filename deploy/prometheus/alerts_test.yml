# Run these with: promtool test rules alerts_test.yml
rule_files: [alerts.yml]

tests:
  - name: a healthy server raises nothing, though callers send bad images
    interval: 1m
    input_series:
      - { series: convserve_ready, values: 1+0x20 }
      - { series: convserve_rejected_bundles, values: 0+0x20 }
      - { series: 'convserve_requests_total{model="m",status="OK"}', values: 0+100x20 }
      - { series: 'convserve_requests_total{model="m",status="RESOURCE_EXHAUSTED"}', values: 0+1x20 }
      - { series: 'convserve_images_total{model="m",status="INVALID_ARGUMENT"}', values: 0+50x20 }
      - { series: 'convserve_draft_audits_total{model="m",outcome="same"}', values: 0+97x20 }
      - { series: 'convserve_draft_audits_total{model="m",outcome="different"}', values: 0+3x20 }
      - { series: 'convserve_draft_audits_total{model="quiet",outcome="different"}', values: 0+1x20 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 20m, exp_samples: [] }

  - name: each trouble raises its alert
    interval: 1m
    input_series:
      - { series: convserve_ready, values: 0+0x20 }
      - { series: convserve_rejected_bundles, values: 1+0x20 }
      - { series: 'convserve_requests_total{model="m",status="OK"}', values: 0+100x20 }
      - { series: 'convserve_requests_total{model="m",status="RESOURCE_EXHAUSTED"}', values: 0+10x20 }
      - { series: 'convserve_images_total{model="m",status="INTERNAL"}', values: 0+1x20 }
      - { series: 'convserve_request_seconds_bucket{model="m",le="1.0"}', values: 0+90x20 }
      - { series: 'convserve_request_seconds_bucket{model="m",le="2.5"}', values: 0+100x20 }
      - { series: 'convserve_request_seconds_bucket{model="m",le="+Inf"}', values: 0+100x20 }
      - { series: 'convserve_draft_audits_total{model="m",outcome="same"}', values: 0+80x20 }
      - { series: 'convserve_draft_audits_total{model="m",outcome="different"}', values: 0+20x20 }
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{ value: 6 }]
