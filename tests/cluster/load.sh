# Measures what clients see while something happens to the cluster.

results=$logs/results
rate=${RATE:-200}

# Prints a script that finds a process of a node by its command line.
pid_of() {
    echo "ps -o pid,args | sed -n 's/ $1\$//p'"
}

# The command that runs another in the network namespace of a node's client pod.
in_client="nsenter -n -t \$($(pid_of 'sleep 2d'))"

# addresses NAMESPACE SERVICE: the ClusterIPs of both families, with the port.
addresses() {
    kubectl --namespace "$1" get service "$2" --output 'jsonpath={.spec.clusterIPs[0]}:80 [{.spec.clusterIPs[1]}]:80'
}

# start_load NAMESPACE NODE...: a pod on each of the nodes connects to the ClusterIPs and looks up a name.
# Most connections come from outside, where the client is not emulated, to the NodePorts of two nodes.
start_load() {
    cluster_ips=$(addresses "$1" web)
    port=$(kubectl --namespace "$1" get service web --output 'jsonpath={.spec.ports[0].nodePort}')
    shift
    clients=$*
    for client in $clients; do
        on $client "set -f; rm -f /run/counts; renice -n -10 -p \$\$
            $in_client traffic load -rate $(((rate + 19) / 20)) -burst 5 -dns 10.96.0.10:53 \
            -while /run/loading $cluster_ips >/run/counts 2>/run/failures &" >/dev/null
    done
    for client in $clients; do await on $client 'test -e /run/loading'; done
    "$work/traffic" load -rate $((rate - rate / 20)) -while "$state/loading" \
        "192.0.2.10:$port" "192.0.2.11:$port" "[2001:db8::10]:$port" "[2001:db8::11]:$port" \
        >"$state/counts" 2>"$state/failures" &
    outside=$!
    await test -e "$state/loading"
    load_started=$(date +%s)
}

# Sets attempts, failed, broken, lookups, lost and seconds, and writes each failure to the file $1.
stop_load() {
    seconds=$(($(date +%s) - load_started))
    for client in $clients; do on $client 'rm /run/loading' >/dev/null; done
    rm "$state/loading"
    wait $outside
    sed 's/^/outside /' "$state/failures" >"$1"
    for client in $clients; do
        await on $client 'test -s /run/counts'
        on $client 'cat /run/counts' >>"$state/counts"
        on $client 'cat /run/failures' | sed -n "s/^./$client &/p" >>"$1"
    done
    read -r attempts failed broken lookups lost <<SUMS
$(awk '{ for (i = 1; i <= 5; i++) sum[i] += $i } END { print sum[1], sum[2], sum[3], sum[4], sum[5] }' "$state/counts")
SUMS
}

abandon_load() {
    rm -f "$state/loading"
    for client in $nodes; do on $client 'rm -f /run/loading' >/dev/null || true; done
}

# measure ALLOWED FUNCTION: runs the function under load, and adds a line to the results. Under sluice
# no attempt may fail. ALLOWED names the other counts that may be above zero: broken, lost or nothing.
# $namespace has the Service, and $client_nodes the clients.
measure() {
    allowed=$1 scenario=$2 label="$proxy${mode:+ $mode}"
    printf '\n== %s: %s (%s)\n' "$label" "$scenario" "$(date +%T)"
    start_load "${namespace:-default}" ${client_nodes:-$nodes}
    $scenario
    stop_load "$logs/failures-$(echo "$label" | tr ' ' -)-$scenario"
    verdict=passed
    [ "$failed" = 0 ] || verdict=FAILED
    case $allowed in *broken*) ;; *) [ "$broken" = 0 ] || verdict=FAILED ;; esac
    case $allowed in *lost*) ;; *) [ "$lost" = 0 ] || verdict=FAILED ;; esac
    [ "$proxy" != kube-proxy ] || verdict=compared
    [ "$attempts" -ge $((rate * seconds)) ] && [ "$lookups" -gt 0 ] || verdict='FAILED (too little load)'
    row "$label" "$scenario" "$rate" "$seconds" "$attempts" "$failed" "$broken" "$lookups" "$lost" "$verdict" |
        tee -a "$results"
}

row() {
    printf '%-18s %-30s %4s %7s %8s %6s %6s %8s %5s  %s\n' "$@"
}
