# Puts the cluster under one Service proxy or another, and finds out whether that one decides.

kube_proxy_image=localhost/kube-proxy:$(kubernetes_version)
sluice_image=localhost/sluice:test
api_server=https://192.0.2.1:6443
pod_cidrs=10.244.0.0/16,fd00:244::/56

# A kept cluster gets the image again if it has changed.
load_image() {
    ! cmp -s "$work/sluice.tar" "$state/loaded.tar" || return 0
    "$debian/busybox-static/bin/busybox" httpd -f -p 81 -h "$work" &
    server=$!
    for node in $nodes; do
        await on $node 'wget -q -O - http://192.0.2.1:81/sluice.tar | ctr --namespace k8s.io images import -'
    done
    kill $server
    cp "$work/sluice.tar" "$state/loaded.tar"
}

has_no_terminating_pod() {
    expect_none Terminating kubectl get pods --all-namespaces
}

await_daemonsets() {
    for daemonset in $(system get daemonsets --output name); do
        system rollout status "$daemonset" --timeout 15m >/dev/null
    done
    await has_no_terminating_pod
}

# await_deployment NAMESPACE NAME
await_deployment() {
    kubectl --namespace "$1" rollout status "deployment/$2" --timeout 15m >/dev/null
    await has_no_terminating_pod
}

# Returns once each node has one ready pod of web and one of CoreDNS.
spread_pods() {
    kubectl uncordon $nodes >/dev/null
    kubectl rollout status daemonset/client --timeout 15m >/dev/null
    spread default web app=web
    spread kube-system coredns k8s-app=kube-dns
}

spread() {
    await_deployment "$1" "$2"
    for node in $nodes; do
        prints . kubectl --namespace "$1" get pods --selector "$3" --field-selector "spec.nodeName=$node" \
            --output name && continue
        # The scheduler gives the replacement to the node that has none.
        kubectl --namespace "$1" delete pod "$(kubectl --namespace "$1" get pods --selector "$3" \
            --output 'jsonpath={range .items[*]}{.metadata.name} {.spec.nodeName}{"\n"}{end}' |
            awk 'seen[$2]++ { print $1; exit }')"
        await_deployment "$1" "$2"
    done
}

# reaches NODE NAMESPACE SERVICE: whether the node's client pod gets an answer in both families.
reaches() {
    for address in $(addresses "$2" "$3" | sed 's/:80 \[/ /; s/]:80$//'); do
        prints '^pong$' on "$1" "$in_client nc -w 5 $address 80" || return 1
    done
}

# Only a proxy that runs now can know a Service that is made now, or the new port of an old one.
# Rules that an earlier proxy has left send the old one to a closed port.
await_current_rules() {
    kubectl delete service later --ignore-not-found >/dev/null
    expose later 8080
    expose earlier 8080
    for node in $nodes; do
        await reaches $node default later
        await reaches $node default earlier
    done
    expose earlier 1
    for node in $nodes; do await is_refused $node; done
}

is_refused() {
    ! reaches "$1" default earlier
}

expose() {
    kubectl apply --filename - >/dev/null <<JSON
{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "$1"},
 "spec": {"ipFamilyPolicy": "RequireDualStack", "selector": {"app": "web"},
          "ports": [{"port": 80, "targetPort": $2}]}}
JSON
}

# expect_in_charge PROGRAM: every node runs this program and not the other, and follows changes.
expect_in_charge() {
    await_daemonsets
    for node in $nodes; do
        await prints "^$1\$" on $node 'for pid in $(pidof sluice kube-proxy); do
            basename "$(readlink /proc/$pid/exe)"; done | sort -u | paste -s'
    done
    await_current_rules
}

set_image() {
    system set image daemonset/kube-proxy "kube-proxy=$1"
}

select_kube_proxy_nodes() {
    system patch daemonset kube-proxy --patch "{\"spec\":{\"template\":{\"spec\":{\"nodeSelector\":{\"kube-proxy\":$1}}}}}"
}

uninstall_sluice() {
    helm uninstall sluice --namespace kube-system --ignore-not-found >/dev/null
    kubectl delete -k deploy --ignore-not-found >/dev/null
}

# use_kube_proxy MODE
use_kube_proxy() {
    proxy=kube-proxy mode=$1
    uninstall_sluice
    system rollout status daemonset/kube-proxy --timeout 15m >/dev/null
    if ! prints "^mode: $mode\$" system get configmap kube-proxy --output 'jsonpath={.data.config\.conf}'; then
        system get configmap kube-proxy --output yaml | sed "s/^    mode: .*/    mode: $mode/" |
            kubectl replace --filename -
        system rollout restart daemonset/kube-proxy
    fi
    set_image "$kube_proxy_image"
    select_kube_proxy_nodes null
    await_daemonsets
    [ $mode != ipvs ] || delete_sluices_tables
    spread_pods
    expect_in_charge kube-proxy
}

# The rules that an earlier step has left in another mode cannot give way to IPVS.
delete_sluices_tables() {
    for node in $nodes; do
        on $node 'for family in ip ip6; do nft "add table $family sluice; delete table $family sluice"; done'
    done
}

# kubeadm's DaemonSet with sluice's image, and nothing else installed.
use_swap() {
    uninstall_sluice
    set_image "$sluice_image"
    select_kube_proxy_nodes null
    proxy=swap mode=
    await_daemonsets
    spread_pods
    expect_in_charge sluice
}

# chart COMMAND [OPTION...]
chart() {
    command=$1
    shift
    helm "$command" sluice deploy/helm --namespace kube-system --set apiServer=$api_server \
        --set image.tag=test --set-literal config.clusterCIDR=$pod_cidrs --set drainPolicy.enabled=true "$@"
}

use_chart() {
    helm status sluice --namespace kube-system >/dev/null 2>&1 || chart install
    await_daemonsets
    select_kube_proxy_nodes '"on"'
    proxy=chart mode=
    spread_pods
    expect_in_charge sluice
}
