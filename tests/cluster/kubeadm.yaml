apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.1}
nodeRegistration: {name: control-plane, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: KUBERNETES_VERSION
imageRepository: localhost
dns: {imageTag: test}
etcd:
  external: {endpoints: ["http://127.0.0.1:2379"]}
networking:
  podSubnet: 10.244.0.0/16,fd00:244::/56
  serviceSubnet: 10.96.0.0/16,fd00:96::/112
apiServer:
  # For the drain policy.
  extraArgs:
    - {name: feature-gates, value: MutatingAdmissionPolicy=true}
    - {name: runtime-config, value: admissionregistration.k8s.io/v1beta1=true}
# So that neither has to wait for its old lease when it is started again.
controllerManager:
  extraArgs:
    - {name: leader-elect, value: "false"}
    - {name: flex-volume-plugin-dir, value: /etc/kubernetes/volumes}
scheduler:
  extraArgs: [{name: leader-elect, value: "false"}]
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# The guest has no systemd.
cgroupDriver: cgroupfs
resolvConf: /etc/resolv.conf
# Measuring the pods' disk use and scanning their cgroups are costly under emulation.
cgroupsPerQOS: false
enforceNodeAllocatable: [none]
localStorageCapacityIsolation: false
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: iptables
