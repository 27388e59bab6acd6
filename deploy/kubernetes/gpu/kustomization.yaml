apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images: # Set each newName to the name that you pushed the image under.
  - { name: convserve, newName: convserve-cuda, newTag: 0.3.0 }
  - { name: convserve-export, newTag: 0.3.0 }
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
  # CPU utilization does not show how busy the GPU is, so also scale on the queue length. That needs
  # a custom metrics adapter, such as prometheus-adapter.
  - target: { kind: HorizontalPodAutoscaler }
    patch: |-
      - op: add
        path: /spec/metrics/-
        value:
          type: Pods
          pods:
            metric: { name: convserve_queued_images }
            target: { type: AverageValue, averageValue: "256" }
