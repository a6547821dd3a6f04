#!/usr/bin/env bash
# Runs bench_ring.py on gloo, with half the ranks in each of two network namespaces that a slow link
# joins. Both are private to this run. Needs Linux, iproute2 and user namespaces.
#
#     scripts/slow_link.sh RANKS RATE [bench_ring.py's options]    # RATE is tc's, such as 100mbit
set -euo pipefail
if [[ $# -lt 2 ]]; then
    echo "Usage: $0 RANKS RATE [bench_ring.py's options]" >&2
    exit 2
fi
if [[ -z ${IN_NAMESPACE:-} ]]; then
    IN_NAMESPACE=1 exec unshare --user --map-root-user --net "$0" "$@"
fi
ranks=$1 rate=$2
shift 2

unshare --net sleep infinity &
far=$!
trap 'kill $(jobs -p) 2>/dev/null' EXIT
until [[ $(readlink /proc/$far/ns/net) != "$(readlink /proc/$$/ns/net)" ]]; do sleep 0.1; done
sides=("$$" "$far")

ip link add slow type veth peer name slow netns "$far"
for side in 0 1; do
    nsenter --target "${sides[side]}" --net sh -ec "
        ip link set lo up
        ip address add 10.0.0.$((side + 1))/24 dev slow
        ip link set slow up
        tc qdisc add dev slow root tbf rate $rate burst 64kb latency 20ms"
done

export MASTER_ADDR=10.0.0.1 MASTER_PORT=29500 WORLD_SIZE=$ranks GLOO_SOCKET_IFNAME=slow
export OMP_NUM_THREADS=1
workers=()
for ((rank = 0; rank < ranks; rank++)); do
    RANK=$rank nsenter --target "${sides[2 * rank / ranks]}" --net \
        python "$(dirname "$0")/bench_ring.py" --device cpu "$@" &
    workers+=($!)
done
for worker in "${workers[@]}"; do wait "$worker"; done
