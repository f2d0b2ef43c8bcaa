# The drain gate finds the other nodes through this Service.
apiVersion: v1
kind: Service
metadata:
  name: sluice
  namespace: kube-system
  labels:
    app.kubernetes.io/name: sluice
spec:
  clusterIP: None
  # A node whose sluice is not ready still routes, so it still has to confirm a drain.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: sluice
  ports:
    - {name: drain, port: 10266}
