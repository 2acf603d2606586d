#!/bin/sh
# Lets all ranks of a job on this host share one GPU. Put it in front of the program:
#
#     mpirun -n 4 examples/share_gpu.sh ./quick_start_job
#     torchrun --standalone --nproc-per-node 4 --no-python examples/share_gpu.sh ./quick_start_job
#
# NCCL refuses two ranks on one GPU of one host, so each rank claims to be a host of its own and
# the ranks talk over loopback. They take turns on the GPU: results are right, timings mean nothing.
set -eu
: "${1:?usage: share_gpu.sh PROGRAM [ARGUMENT...]}"

export NCCL_HOSTID="process-$$"
export NCCL_SOCKET_IFNAME='=lo' NCCL_IB_DISABLE=1 NCCL_NET_PLUGIN=none NCCL_RAS_ENABLE=0

# With one GPU visible, ncclpp takes it whatever the local rank.
visible=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES="${visible%%,*}"

exec "$@"
