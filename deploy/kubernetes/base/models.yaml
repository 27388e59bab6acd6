# The repository that every pod watches, and a Job that exports the first model into it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: convserve-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 5Gi }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: convserve-export
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: export
          image: convserve-export
          args: [export, resnet50, --out=/models/resnet50/1, --force]
          resources:
            requests: { cpu: "1", memory: 3Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: convserve-models }
        - name: scratch
          emptyDir: {}
