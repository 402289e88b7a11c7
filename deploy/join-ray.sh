#!/usr/bin/env bash
# Runs `ray start` on a worker host, and ends that node once its head has stopped.
# `ray down` stops only the head of existing hosts. Left alone, a worker host's raylet would wait a
# minute for it, and the log monitor would stay for ever.
#
#   join-ray.sh HEAD_IP PORT [FLAG of `ray start`]...
set -eu

# In a new session, this script's process group holds only this node's processes.
if [ "$1" != --in-new-session ]; then
    exec setsid --fork --wait "$BASH" "$0" --in-new-session "$@"
fi
head_ip=$2
port=$3
shift 3

# A head that is only out of reach does not count. The raylet decides how long to wait for that.
head_has_stopped() {
    LC_ALL=C timeout --foreground 2 bash -c ": </dev/tcp/$head_ip/$port" 2>&1 | grep -q refused
}

end_with_the_cluster() {
    while pgrep --pgroup 0 --exact raylet && ! head_has_stopped; do
        sleep 2
    done
    kill -KILL 0
}

ray start --address="$head_ip:$port" "$@"
end_with_the_cluster </dev/null >/dev/null 2>&1 &
