# shellcheck shell=bash
# Perlmutter, at NERSC. Written from public sources, and not yet run on the machine itself.

module load nccl # with the libfabric plugin, without which NCCL falls back to sockets

if [[ ${SLURM_JOB_ID:-} ]]; then
    export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-hsn}
fi
export NCCL_NET_GDR_LEVEL=PHB NCCL_CROSS_NIC=1
export SLURM_GPU_BIND=none # srun --gpu-bind=none: NCCL must see all the GPUs of a node
