apiVersion: apps/v1
kind: Deployment
metadata:
  name: convserve
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: convserve }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: convserve }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8080" }
    spec:
      enableServiceLinks: false # Service links would set CONVSERVE_PORT to a tcp:// URL.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40 # The drain delay, the drain timeout and 5 s to spare.
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: convserve }
      containers:
        - name: server
          image: convserve
          args: [serve, /models, --drain-delay=5, --drain-timeout=30, --log-format=json]
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8080 }
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: convserve-models, readOnly: true }
