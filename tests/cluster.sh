#!/usr/bin/env bash
# A Ray cluster of network namespaces, to be run inside namespaces of its own. During one ingest, a node is
# cut off, another is killed, and a third joins. Usage: cluster.sh ENCODER, in a folder that holds slides/.
set -eu
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /mnt
ip link add lan type bridge
ip link set lan up
ip address add 10.99.0.1/24 dev lan

export HOME=/mnt RAY_TMPDIR=/mnt RAY_AUTH_MODE=token RAY_AUTH_TOKEN=0123456789abcdef OMP_NUM_THREADS=1
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1
export RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=5000 RAY_health_check_failure_threshold=3
export RAY_worker_niceness=0
echo '{}' > /mnt/ray_bootstrap_config.yaml
common=(--object-store-memory=100000000 --disable-usage-stats)

add_node() { # NUMBER [COMMAND TO RUN ON IT FIRST]
  ip netns add "n$1"
  ip link add "v$1" type veth peer name eth0 netns "n$1"
  ip link set "v$1" master lan up
  ip -n "n$1" address add "10.99.0.$1/24" dev eth0
  ip -n "n$1" link set eth0 up
  ip -n "n$1" link set lo up
  ip netns exec "n$1" sh -c "${2:-true}; RAY_TMPDIR=/mnt ray start --address=10.99.0.1:6379 \
    --node-ip-address=10.99.0.$1 --num-cpus=1 ${common[*]}" >> ray.log 2>&1
}
wait_for_fragments() {
  until [ "$(find store/tiny.lance/data -name '*.lance' 2>/dev/null | wc -l)" -ge "$1" ]; do
    kill -0 "$ingest"
    sleep 0.1
  done
}

ray start --head --node-ip-address=10.99.0.1 --num-cpus=0 --include-dashboard=false "${common[@]}" >> ray.log 2>&1
add_node 2
add_node 3
add_node 4 "mount -t tmpfs tmpfs slides"

fs ingest slides --store store --encoder "$1" --address 10.99.0.1:6379 --json &
ingest=$!
wait_for_fragments 6
ip link set v2 down
wait_for_fragments 12
ip netns pids n3 | xargs kill -9
add_node 5
wait "$ingest"
