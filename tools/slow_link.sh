#!/usr/bin/env bash
# Checks that `mxrec profile` names a link that is really slow.
#
#   tools/slow_link.sh [SOURCE [TARGET [RATE]]]      default: 0 2 200mbit
#
# Three ranks run as three hosts, each a network namespace on one bridge, and tc limits the traffic
# from rank SOURCE to rank TARGET. All of it lives inside private namespaces, which vanish at exit,
# so the host's network is untouched. It needs iproute2, and root or user namespaces.
# PYTHON names an interpreter with mxrec[mpi] (default: the checkout's .venv).
set -euo pipefail

source_rank=${1:-0} target_rank=${2:-2} rate=${3:-200mbit}
if [[ $source_rank != [012] || $target_rank != [012] || $source_rank == "$target_rank" ]]; then
  echo "usage: $0 [SOURCE [TARGET [RATE]]], with two different ranks from 0 to 2" >&2
  exit 2
fi

if [[ ${MXREC_SLOW_LINK_PID:-} != "$$" ]]; then
  isolate=(unshare --net --mount)
  ((EUID == 0)) || isolate+=(--map-root-user)
  MXREC_SLOW_LINK_PID=$$ exec "${isolate[@]}" bash "$0" "$@"
fi

cd "$(dirname "$0")/.."
python=${PYTHON:-$PWD/.venv/bin/python}
mpirun=$("$python" -c 'import os, sys; print(os.path.dirname(sys.executable))')/mpirun
export PATH=$PATH:/usr/sbin:/sbin TF_CPP_MIN_LOG_LEVEL=3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

address() { echo "10.77.0.$(($1 + 1))"; }

# `ip netns` keeps its names under /run.
mount -t tmpfs tmpfs /run
ip link set lo up
ip link add name switch type bridge
ip address add 10.77.0.254/24 dev switch
ip link set switch up
for rank in 0 1 2; do
  host=$(address $rank)
  ip netns add "$host"
  ip link add name "port$rank" type veth peer name eth0 netns "$host"
  ip link set "port$rank" master switch up
  ip -n "$host" address add "$host/24" dev eth0
  ip -n "$host" link set eth0 up
  ip -n "$host" link set lo up
done

# Traffic that matches no filter bypasses the limit.
shape() { ip netns exec "$(address "$source_rank")" tc "$@"; }
shape qdisc add dev eth0 root handle 1: htb
shape class add dev eth0 parent 1: classid 1:1 htb rate "$rate" quantum 60000
shape filter add dev eth0 parent 1: protocol ip u32 \
  match ip dst "$(address "$target_rank")" flowid 1:1

# mpirun starts its daemon on each host through this, in place of ssh.
cat >"$work/enter" <<'END'
#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname host${host##*.}; $*"
END
chmod +x "$work/enter"

cat >"$work/job.py" <<'END'
import sys

import numpy as np

from mxrec import profiler
from mxrec._comm.world import current_world

world = current_world()
with profiler.record(sys.argv[1]) as recording:
    for _ in range(20):
        recording.next_step()
        for op, size in ("keys", 50_000), ("rows", 1_600_000), ("gradients", 1_600_000):
            world.all_to_all(op, [np.ones(size, np.uint8)] * world.size)
END

PYTHONPATH=$PWD "$mpirun" --allow-run-as-root --bind-to none -x PYTHONPATH \
  --host "$(address 0),$(address 1),$(address 2)" \
  --prtemca plm_ssh_agent "$work/enter" --prtemca plm_ssh_no_tree_spawn 1 \
  --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include eth0 \
  "$python" "$work/job.py" "$work/trace" 2>"$work/log" || {
  cat "$work/log" >&2
  exit 1
}

"$python" -c 'import sys, _mxrec_command; sys.exit(_mxrec_command.main())' profile "$work/trace" |
  tee "$work/report"
if grep -q "^Link $source_rank-$target_rank is slow\." "$work/report"; then
  echo "PASS: the report names link $source_rank-$target_rank."
else
  echo "FAIL: the report does not name link $source_rank-$target_rank." >&2
  exit 1
fi
