# This runtime serves an InferenceService that has `modelFormat: {name: convserve}` and a bundle as
# its storageUri. Name the InferenceService after the bundle's model, because KServe uses that name
# as the model name in its URLs.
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
      image: convserve-cpu:0.3.0 # Use the name that you pushed the image under.
      # --port overrides CONVSERVE_PORT, which Kubernetes sets if a Service is named convserve.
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
