# What the cluster and the steps both know. Source this at the repository's root.

work=$PWD/target/cluster
logs=$work/logs
state=$work/state
. tests/guest.sh
. tests/kubelet/wait.sh

nodes='node-0 node-1 node-2'
control_plane=$state/control-plane
export KUBECONFIG=$control_plane/etc/kubernetes/admin.conf KUBECACHEDIR=$state/cache

kubernetes_version() {
    kubeadm version --output short
}

# on NODE SCRIPT
on() {
    curl --silent --show-error --fail-with-body --noproxy '*' --max-time 600 --data-binary "$2" \
        "http://192.0.2.1${1#node-}:81/cgi-bin/run"
}
