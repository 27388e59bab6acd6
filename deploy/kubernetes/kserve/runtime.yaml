# For an InferenceService with `modelFormat: {name: convserve}`, whose storageUri is a bundle. Give
# the InferenceService the bundle's name, as KServe's URLs take the model's name from it.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: convserve
spec:
  annotations: { prometheus.kserve.io/port: "8080", prometheus.kserve.io/path: /metrics }
  supportedModelFormats:
    - { name: convserve, version: "1", autoSelect: true }
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: convserve-cpu:0.2.0 # The name that you pushed it under.
      # The port is given, since a Service named convserve would set CONVSERVE_PORT.
      args: [serve, /mnt/models, --port=9000, --http-port=8080, --drain-timeout=25, --log-format=json]
      readinessProbe:
        httpGet: { path: /readyz, port: 8080 }
      resources:
        requests: { cpu: "2", memory: 1Gi }
        limits: { cpu: "2", memory: 4Gi }
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
        seccompProfile: { type: RuntimeDefault }
