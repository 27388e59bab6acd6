apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images: # Give each the name that you pushed it under, as newName.
  - { name: convserve, newName: convserve-cuda, newTag: 0.2.0 }
  - { name: convserve-export, newTag: 0.2.0 }
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: convserve
      spec:
        template:
          spec:
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: server
                resources:
                  requests: { cpu: "8", memory: 8Gi }
                  limits: { cpu: "8", memory: 16Gi, nvidia.com/gpu: "1" }
                volumeMounts:
                  - { name: scratch, mountPath: /tmp } # For CUDA's caches.
            volumes:
              - { name: scratch, emptyDir: {} }
  # The CPU says little of a busy GPU. This metric needs an adapter, such as prometheus-adapter.
  - target: { kind: HorizontalPodAutoscaler }
    patch: |-
      - op: add
        path: /spec/metrics/-
        value:
          type: Pods
          pods:
            metric: { name: convserve_queued_images }
            target: { type: AverageValue, averageValue: "256" }
