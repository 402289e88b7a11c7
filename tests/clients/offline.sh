#!/bin/sh
# Runs a command in a network namespace that has only loopback, so that no telemetry can leave.
set -eu
export HF_HUB_OFFLINE=1 no_proxy=127.0.0.1,localhost
# Anyone but root needs a user namespace in order to make a network namespace.
[ "$(id -u)" = 0 ] || as_root=--map-root-user
exec unshare ${as_root:-} --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
