#!/usr/bin/env bash
# A one-node Slurm, to be run inside namespaces of its own, and both scripts of infra/ on it.
# Usage: slurm.sh SLIDES ENCODER
set -eu
infra=$(dirname "$0")/../infra
mount -t tmpfs tmpfs /mnt
ip link add lan type bridge
ip link set lan up
ip address add 10.99.0.1/24 dev lan
printf '127.0.0.1 localhost\n10.99.0.1 %s\n' "$(hostname -s)" > /mnt/hosts
mount --bind /mnt/hosts /etc/hosts

mkdir -m 755 /mnt/munge /mnt/state /mnt/spool
(umask 077; head -c 128 /dev/urandom > /mnt/munge/key)
munged --force --key-file=/mnt/munge/key --socket=/mnt/munge/socket --pid-file=/mnt/munge/pid \
  --log-file=/mnt/munge/log --seed-file=/mnt/munge/seed

export SLURM_CONF=/mnt/slurm.conf
cat > "$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)
AuthInfo=socket=/mnt/munge/socket
SlurmUser=root
StateSaveLocation=/mnt/state
SlurmdSpoolDir=/mnt/spool
SlurmctldPidFile=/mnt/slurmctld.pid
SlurmdPidFile=/mnt/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=$(hostname -s) CPUs=2 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES
END
slurmctld -D > slurmctld.log 2>&1 &
slurmd -D > slurmd.log 2>&1 &
until sinfo --noheader --format=%t 2> /dev/null | grep -qx idle; do sleep 0.5; done

sbatch --wait --array=1-2 --cpus-per-task=1 --mem=3G "$infra/slurm-array.sbatch" "$1" --store array --encoder "$2"
sbatch --wait --cpus-per-task=2 --mem=6G "$infra/slurm-ray.sbatch" "$1" --store ray --encoder "$2"
