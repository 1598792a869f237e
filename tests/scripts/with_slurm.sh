#!/bin/sh
# Runs a command beside a Slurm cluster of one node. Start it as root of new network, mount and PID namespaces, with which the
# daemons end.
set -e
ip link set lo up
# Slurm resolves no address on a machine that has only 127.0.0.1.
ip address add 10.1.0.1/32 dev lo
folder=$(mktemp -d -p "$PUTLANE_DIR")
export SLURM_CONF="$folder/slurm.conf"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoInAddrAny
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
SlurmUser=root
StateSaveLocation=$folder
SlurmdSpoolDir=$folder
SlurmctldPidFile=$folder/controller.pid
SlurmdPidFile=$folder/node.pid
SlurmdParameters=config_overrides
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
END
# No cgroup is used, but the plugin for version 2 would not start without systemd.
echo CgroupPlugin=cgroup/v1 >"$folder/cgroup.conf"
slurmctld -D >"$folder/controller.log" 2>&1 &
slurmd -D >"$folder/node.log" 2>&1 &
timeout 30 sh -c 'until sinfo -h -o %t | grep -qx idle; do sleep 0.5; done' || { cat "$folder"/*.log; exit 1; }
"$@"
