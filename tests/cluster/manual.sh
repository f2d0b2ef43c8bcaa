# Step 5: the plugin's commands, and those of the README and the migration guide as they are written.

# Prints the commands of a page's `sh` blocks, one on each line, with the placeholders filled in.
# Those that build sluice or run its other tests have no use for a cluster, and those that list
# what IPVS has left have none in this one.
commands_of() {
    sed -n '/^ *```sh$/,/^ *```$/p' "$1" | sed -e ':more' -e '/\\$/ { N; s/\\\n *//; b more; }' |
        sed -E -e 's/^ *//; s/ +# .*//' -e '/^(```|#|$|cargo |tests\/|deploy\/image\/build |ipvsadm |ip route )/d' \
            -e "s#\\b(SLUICE_)?IMAGE\\b#$sluice_image#; s/\\bNODE\\b/node-1/; s#\\bSERVICE\\b#default/web#" \
            -e "s#\\bREPOSITORY\\b#${sluice_image%:*}#; s#\\bTAG\\b#${sluice_image#*:}#" \
            -e "s#\\bAPI_SERVER\\b#$api_server#; s#\\bPOD_CIDR\\b#$pod_cidrs#; s/\\bMODE\\b/iptables/"
}

# The operator's home and checkout, with the edits that the manual asks for.
prepare_checkout() {
    home=$state/home
    rm -rf "$home"
    mkdir -p "$home/.kube" "$home/target/release"
    cp "$KUBECONFIG" "$home/.kube/config"
    cp -r deploy "$home"
    ln -s "$(command -v sluice)" "$(command -v kubectl-sluice)" "$home/target/release"
    sed -i "s|<SET_THE_API_SERVER_URL_IN_KUSTOMIZATION_YAML>|$api_server|; s|newTag: .*|newTag: test|" \
        "$home/deploy/kustomization.yaml"
    sed -i "s|clusterCIDR: \"\"|clusterCIDR: $pod_cidrs|; s|mode: nftables|mode: iptables|" "$home/deploy/configmap.yaml"
}

# Like an operator, it lets each rollout finish before the next command.
follow() {
    commands_of "$1" >"$state/commands"
    [ -s "$state/commands" ] || fail "$1 has no commands"
    while read -r line <&3; do
        # The guide allows the cleanup only once kube-proxy has written its rules.
        case $line in *--cleanup*) expect_in_charge kube-proxy ;; esac
        echo "\$ $line"
        (cd "$home" && HOME=$home sh -c "$line") >"$state/output" 2>&1 ||
            fail "a command of $1 has failed: $(cat "$state/output")"
        head -n 20 "$state/output"
        await_daemonsets
    done 3<"$state/commands"
}

follow_the_readme() {
    follow README.md
}

follow_the_migration_guide() {
    follow docs/migration.md
    # `kubectl debug` does not wait for its command.
    await prints 'node-debugger.*Completed' kubectl get pods
    expect_none sluice on node-1 'nft list tables'
    expect_in_charge kube-proxy
}

ask_the_plugin() {
    endpoint=$(kubectl get pods --selector app=web --output 'jsonpath={.items[0].status.podIP}')
    for question in status 'explain default/web' doctor; do
        echo "\$ kubectl sluice $question"
        kubectl sluice $question
        for node in $nodes; do expect "\"$node\"" kubectl sluice $question --output json; done
    done
    expect "$endpoint:8080" kubectl sluice explain default/web
}

follow_the_manual() {
    prepare_checkout
    use_kube_proxy iptables
    expect 'set image' kubectl sluice preflight
    proxy=manual mode=
    measure nothing follow_the_migration_guide
    measure nothing follow_the_readme
}
