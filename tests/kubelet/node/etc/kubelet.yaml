apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# The API server has no client certificate, and nothing else can reach the guest.
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
# The guest has no disk and no iptables.
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
# Nothing answers there, but without it the kubelet warns about each pod.
clusterDNS: [10.96.0.10]
