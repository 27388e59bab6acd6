# The Service is headless so that clients see every pod. With a cluster IP, all of a gRPC client's
# calls would share one connection, and so go to one pod.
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
