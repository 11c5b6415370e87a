# shellcheck shell=bash
# JUWELS Booster, at JSC. Written from public sources, and not yet run on the machine itself.
# Add `module load` lines here for the Python and the CUDA that your environment was made with.

if [[ ${SLURM_JOB_ID:-} ]]; then
    export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-ib0} GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-ib0}
fi

# A node's plain name is on a network that the other nodes cannot reach. With an i, it is on InfiniBand.
export MULTINODE_HOST_SUFFIX=i
