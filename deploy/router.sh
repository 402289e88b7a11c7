#!/usr/bin/env bash
# Keeps `splitflash serve` running in the background on a Ray head, for as long as Ray runs there.
# ray-cluster.yaml calls it. It needs no systemd.
#
#   router.sh start [FLAG]...   Start it with these flags, and wait until it serves or fails.
#   router.sh stop              Drain it, and wait until it has ended.
set -u

KEYS=~/.splitflash.env
LOG=~/splitflash.log
# The supervisor holds a lock on this file. So a pid that is left from before a reboot is not used.
PID_FILE=~/.splitflash.pid
RESTART_DELAY_S=5
ENDED="The router has ended with status"

is_running() {
    ! flock --nonblock --shared "$PID_FILE" true
}

# A key that is already there is kept, since clients have it.
make_keys() {
    (umask 077 && touch "$KEYS")
    for name in SPLITFLASH_API_KEY SPLITFLASH_ADMIN_KEY; do
        if ! grep -qE "^(export +)?$name=" "$KEYS"; then
            [ -z "$(tail -c 1 "$KEYS")" ] || echo >>"$KEYS" # an editor may leave no last newline
            echo "$name=$(python3 -c 'import secrets; print(secrets.token_hex())')" >>"$KEYS"
        fi
    done
}

# This restarts the router until SIGTERM comes or the raylet ends. `ray down` ends only the raylet.
supervise() {
    local raylet=$1 router='' is_stopping=false
    shift
    exec 9>>"$PID_FILE"
    flock 9
    echo $$ >"$PID_FILE"
    # A second SIGTERM would cut the drain short, so the router gets only the first.
    trap 'trap "" TERM; is_stopping=true; [ -z "$router" ] || kill "$router"' TERM
    (while kill -0 $$ && kill -0 "$raylet"; do sleep 1; done; kill $$) 9>&- 2>/dev/null &
    local watcher=$!

    until $is_stopping; do
        (set -a && . "$KEYS" && exec splitflash serve "$@") 9>&- &
        router=$!
        wait "$router"
        local status=$?
        if $is_stopping; then # the signal has interrupted that wait
            wait "$router"
            status=$?
        fi
        router=''
        echo "$ENDED $status."
        $is_stopping || sleep $RESTART_DELAY_S
    done
    kill "$watcher" 2>/dev/null
}

start() {
    local raylet line
    if is_running; then
        echo "error: the router is already running. Stop it with \`$0 stop\`." >&2
        return 1
    fi
    if ! raylet=$(pgrep --newest --euid "$UID" --exact raylet); then
        echo "error: Ray is not running on this host. Start it with \`ray up\`." >&2
        return 1
    fi
    make_keys
    (umask 077 && touch "$LOG")
    local log_bytes
    log_bytes=$(wc -c <"$LOG")
    setsid nohup "$BASH" "$0" supervise "$raylet" "$@" </dev/null >>"$LOG" 2>&1 &
    local supervisor=$!

    while IFS= read -r line; do
        echo "$line"
        case $line in
        *"Serving "*" at http"*) return 0 ;;
        "$ENDED"*) break ;;
        esac
    done < <(exec tail --follow --bytes=+$((log_bytes + 1)) --pid="$supervisor" "$LOG")
    stop
    echo "error: the router did not start. If it lacks nodes, the log of the worker hosts'" \
        "set-up is /tmp/ray/session_latest/logs/monitor.out, on the head." >&2
    return 1
}

stop() {
    if is_running; then
        kill "$(cat "$PID_FILE")"
        flock --shared "$PID_FILE" true
    fi
}

case ${1:-} in
start | stop | supervise) "$@" ;;
*)
    echo "usage: $0 start [FLAG]... | stop" >&2
    exit 2
    ;;
esac
