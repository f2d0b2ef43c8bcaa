# Required: the API server's address, as https://HOST:PORT. The ClusterIP of the `kubernetes` Service
# does not work, because nothing routes it on a node until sluice runs.
apiServer: ""

image:
  repository: localhost/sluice
  # If this is empty, the chart's appVersion is used.
  tag: ""
  # As sha256:HEX. It takes precedence over the tag.
  digest: ""
  # Always, IfNotPresent or Never. If this is empty, Kubernetes chooses by the tag.
  pullPolicy: ""
# Each entry is {name: SECRET}.
imagePullSecrets: []

# Fields of a KubeProxyConfiguration. Set clusterCIDR to the pod CIDR. See docs/configuration.md.
config:
  clusterCIDR: ""
  mode: nftables

# Extra flags for the daemon, and for the init container that writes the kernel settings.
extraArgs: []
# Extra environment variables for the daemon and the init container.
extraEnv: []

# Sets --shutdown-timeout, and makes the pod's grace period 10 s longer than that. Keep it above the
# timeout of any preStop hook that uses the drain gate, so that waiting hooks can finish.
shutdownTimeoutSeconds: 90

# Adds the drain gate's preStop hook to the pods of every namespace with the label sluice/drain=enabled.
# The API server must serve MutatingAdmissionPolicy. The hook follows a --drain-port in extraArgs.
drainPolicy:
  enabled: false
  # The longest timeout that a hook gets, however long its pod's grace period is.
  maxTimeoutSeconds: 70

# A node that these three keep sluice away from has no Service routing, unless kube-proxy runs there.
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists

priorityClassName: system-node-critical

# There are no limits, because a throttled or killed proxy leaves its node with outdated rules.
resources:
  requests: {cpu: 25m, memory: 64Mi}
# The same for the init container.
initResources: {}

# Labels for every object of the chart, and for the pods. The chart sets app.kubernetes.io/name itself.
commonLabels: {}
podLabels: {}
podAnnotations: {}

# podMonitor and alerts need the Prometheus operator. Give each the labels that the operator selects on.
podMonitor:
  # Enabling this also opens port 10249 on the node's addresses, unless config.metricsBindAddress is set.
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}

# Creates a ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
