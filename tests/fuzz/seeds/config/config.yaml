apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
clusterCIDR: 10.244.0.0/16,fd00::/64
hostnameOverride: node
healthzBindAddress: "[::]:10256"
nodePortAddresses: [primary]
nftables: {syncPeriod: 30s, masqueradeBit: 14}
conntrack: {maxPerCore: 1, udpTimeout: 1m}
