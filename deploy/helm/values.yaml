# Required: the API server's own address, as https://HOST:PORT. Its Service IP will not do: nothing
# routes that on a node until sluice runs.
apiServer: ""

image:
  repository: localhost/sluice
  # The chart's appVersion, if empty.
  tag: ""
imagePullSecrets: []

# Fields of a KubeProxyConfiguration.
config:
  clusterCIDR: ""
  mode: nftables

# More flags for the daemon, and for the init container that writes the kernel settings.
extraArgs: []

# How long a pod that is told to stop goes on holding drain hooks. Keep it above their timeout.
shutdownTimeoutSeconds: 90

nodeSelector:
  kubernetes.io/os: linux

resources:
  requests: {cpu: 25m, memory: 64Mi}

# The next two need the Prometheus operator, and the labels by which it selects them.
podMonitor:
  # Also opens port 10249 on the node's addresses, unless config.metricsBindAddress is set.
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
