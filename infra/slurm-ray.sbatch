#!/usr/bin/env bash
# One Ray cluster across the job's nodes, with one queue of slides.
#
#   sbatch --nodes=4 --gpus-per-node=4 infra/slurm-ray.sbatch tcga-brca/ --store /shared/brca --encoder uni
#
# The arguments are those of `fs ingest`.
#SBATCH --job-name=fs-ingest
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

# Only this job's processes know the token. Ray would otherwise report usage, and say so even when told not to.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9

# By default Ray's workers yield to every other process.
export RAY_worker_niceness=0

# Without this file in its HOME, the head asks cloud metadata addresses what it is running on.
# PYTHONUSERBASE, below, keeps what `pip install --user` put under the real HOME in sight.
scratch=$(mktemp -d /tmp/fsXXXXXX)
echo '{}' > "$scratch/ray_bootstrap_config.yaml"
trap 'kill $(jobs -p) 2> /dev/null; wait; rm -rf "$scratch"' EXIT

head=$(getent ahostsv4 "$SLURMD_NODENAME" | awk '{print $1; exit}')
port=$((20000 + SLURM_JOB_ID % 10000))
node=(--block --disable-usage-stats --num-cpus="$SLURM_CPUS_PER_TASK" --object-store-memory=200000000)

export PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
HOME=$scratch \
  ray start --head --node-ip-address="$head" --port="$port" --include-dashboard=false \
  --temp-dir="$scratch" "${node[@]}" &
for _ in $(seq 120); do
  [ -s "$scratch/ray_current_cluster" ] && break
  sleep 1
done

if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
  others=$((SLURM_JOB_NUM_NODES - 1))
  srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --no-kill --kill-on-bad-exit=0 \
    --cpus-per-task="$SLURM_CPUS_PER_TASK" ray start --address="$head:$port" "${node[@]}" &
fi

featurestore ingest "$@" --address "$head:$port"
