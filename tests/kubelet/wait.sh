# Waits and assertions, for tests/kubelet and tests/cluster.

fail() {
    printf '%s: %s\n' "$0" "$1" >&2
    exit 1
}

# Repeats a command until it succeeds. Under emulation a pod can take a minute to start.
await() {
    deadline=$(($(date +%s) + ${patience:-600}))
    until attempt=$("$@" 2>&1); do
        [ "$(date +%s)" -lt "$deadline" ] || fail "\`$*\` has failed for ${patience:-600} s: $attempt"
        sleep "${pause:-2}"
    done
}

# prints PATTERN COMMAND...: whether the command succeeds and a line of its output matches.
prints() {
    pattern=$1
    shift
    output=$("$@") && printf '%s\n' "$output" | grep -q -e "$pattern"
}

expect() {
    prints "$@" || fail "expected a line like '$1' in: $output"
}

expect_none() {
    pattern=$1
    shift
    output=$("$@") || fail "\`$*\` has failed: $output"
    ! printf '%s\n' "$output" | grep -e "$pattern" || fail "expected no line like '$pattern'"
}

has_passed() {
    [ "$(date +%s)" -ge "$1" ]
}

system() {
    kubectl --namespace kube-system "$@"
}
