# The load runs in these pods' network namespaces. It is started from the node and not by
# `kubectl exec`, so that it outlasts the API server.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: client}
spec:
  selector:
    matchLabels: {app: client}
  template:
    metadata:
      labels: {app: client}
    spec:
      terminationGracePeriodSeconds: 0
      containers:
        - {name: client, image: "localhost/workload:test", command: [sleep, 2d]}
