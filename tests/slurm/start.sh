#!/usr/bin/env bash
# Run a command with a temporary one-node Slurm cluster that listens on loopback only. As root, on Debian:
#   apt-get install slurmctld slurmd slurm-client munge iproute2
#   tests/slurm/start.sh .venv/bin/pytest tests/test_grid.py -k slurm
set -euo pipefail
if [ -z "${SCORE_TEST_SLURM:-}" ]; then
  # New network, UTS and PID namespaces: nothing is reachable from outside, and all daemons exit with the command.
  SCORE_TEST_SLURM=1 exec unshare --net --uts --pid --fork --kill-child --mount-proc "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm's address lookups need an address besides 127.0.0.1
hostname localhost

state_directory=$(mktemp -d)
trap 'rm -rf "$state_directory"' EXIT
mungekey --create --keyfile "$state_directory/key"
munged --force --key-file "$state_directory/key" --socket "$state_directory/munge" \
  --pid-file "$state_directory/munge.pid" --log-file "$state_directory/munge.log" --seed-file "$state_directory/seed" 2>/dev/null

export SLURM_CONF=$state_directory/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=score
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state_directory/munge
StateSaveLocation=$state_directory/state
SlurmdSpoolDir=$state_directory/spool
SlurmctldPidFile=$state_directory/slurmctld.pid
SlurmdPidFile=$state_directory/slurmd.pid
SlurmctldLogFile=$state_directory/slurmctld.log
SlurmdLogFile=$state_directory/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1
KillWait=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=local Nodes=localhost Default=YES State=UP
CONF
mkdir "$state_directory/state" "$state_directory/spool"
slurmctld
slurmd
for _ in $(seq 30); do
  [ "$(sinfo --noheader --format=%T)" = idle ] && { "$@"; exit; }
  sleep 1
done
tail "$state_directory"/*.log >&2
exit 1
