fail() {
    printf '%s: %s\n' "$0" "$1" >&2
    exit 1
}

# Repeats a command until it succeeds. Under emulation a pod can take a minute to start.
await() {
    deadline=$(($(date +%s) + 600))
    until attempt=$("$@" 2>&1); do
        [ "$(date +%s)" -lt "$deadline" ] || fail "\`$*\` has failed for ten minutes: $attempt"
        sleep 2
    done
}
