# The vocabulary of tests/kubelet/checks.

. tests/kubelet/wait.sh

# The operator's copy of the manifests.
deploy=target/kubelet/state/deploy
cp -r deploy/. "$deploy"

check() {
    printf '\n== %s (at %s s)\n' "$1" $(($(date +%s) - started))
    "$1"
}
started=$(date +%s)

describe_cluster() {
    kubectl get pods --all-namespaces --output wide
    kubectl get events --all-namespaces --field-selector type=Warning
    system logs --selector app.kubernetes.io/name=sluice --prefix --tail 50
}
trap '[ $? = 0 ] || describe_cluster >&2' EXIT

on_node() {
    kubectl exec shell -- sh -c "$1"
}

is_gone() {
    expect_none . kubectl get pod "$1" --ignore-not-found --output name
}

edit() {
    sed -i "$2" "$deploy/$1"
}

install_sluice() {
    kubectl apply -k "$deploy"
}

sluice_pod() {
    system get pods --selector app.kubernetes.io/name=sluice --output 'jsonpath={.items[*].metadata.name}'
}

# Waits until the rollout is complete and the old pod has gone.
await_sluice() {
    system rollout status daemonset/sluice --timeout 10m
    await prints '^[^ ][^ ]*$' sluice_pod
}

has_exited_with_an_error() {
    prints '^[1-9]' system get pod "$(sluice_pod)" \
        --output 'jsonpath={.status.containerStatuses[0].lastState.terminated.exitCode}'
}

sluice() {
    system exec "$(sluice_pod)" -- sluice "$@" 2>&1
}

sluice_log() {
    system logs "$(sluice_pod)"
}

web_pod() {
    kubectl get pods --selector app=web --output 'jsonpath={.items[*].metadata.name}'
}

web_address() {
    kubectl get pod "$(web_pod)" --output 'jsonpath={.status.podIP}'
}

# Patches the spec of web's pods, and waits until a new pod has replaced the old one.
roll_web() {
    replaced=$(web_pod)
    kubectl patch deployment web --patch "{\"spec\": {\"template\": {\"spec\": $1}}}"
    await is_gone "$replaced"
    await_answers_from "$(web_pod)"
}

edge_answer() {
    kubectl exec client --container client -- timeout 10 wget -q -O - http://10.96.0.81
}

client_log() {
    kubectl logs client --container client
}

answers_from() {
    client_log | grep -c -x "$1" || true
}

has_answered() {
    [ "$(answers_from "$1")" -ge "$2" ]
}

# Waits until the pod has answered 50 more of the client's connections.
await_answers_from() {
    await has_answered "$1" $(($(answers_from "$1") + 50))
}

expect_drained() {
    expect "Pod default/$1 is drained" sluice_log
    sluice_log | grep "$1"
    expect_none . kubectl get events --all-namespaces --field-selector reason=FailedPreStopHook --output name
    expect_none '^failed' client_log
}
