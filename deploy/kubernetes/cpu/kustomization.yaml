apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images: # Set each newName to the name that you pushed the image under.
  - { name: convserve, newName: convserve-cpu, newTag: 0.3.0 }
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
            containers:
              - name: server
                resources: # The server takes its number of cores from the CPU limit.
                  requests: { cpu: "2", memory: 1Gi }
                  limits: { cpu: "2", memory: 4Gi }
