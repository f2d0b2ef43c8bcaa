apiVersion: v1
kind: ConfigMap
metadata:
  name: sluice
  namespace: kube-system
data:
  # Every node follows an edit, with no rollout. See docs/configuration.md.
  config.yaml: |
    apiVersion: kubeproxy.config.k8s.io/v1alpha1
    kind: KubeProxyConfiguration
    clusterCIDR: ""
    mode: nftables
