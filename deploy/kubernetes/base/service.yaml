# Headless, so that a client sees every pod. A cluster IP would pin its one connection to one.
apiVersion: v1
kind: Service
metadata:
  name: convserve
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: convserve }
  ports:
    - { name: grpc, port: 50051, appProtocol: kubernetes.io/h2c }
    - { name: http, port: 8080, appProtocol: http }
