# The drain gate finds sluice on the other nodes through this Service. See docs/draining.md.
apiVersion: v1
kind: Service
metadata:
  name: sluice
  namespace: kube-system
  labels:
    app.kubernetes.io/name: sluice
spec:
  clusterIP: None
  # A node's rules keep routing while its sluice pod is not ready, so that node must confirm drains too.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: sluice
  ports:
    - {name: drain, port: 10266}
