# shellcheck shell=bash
# Snellius, at SURF. Written from public sources, and not yet run on the machine itself.

module load 2023
module load foss/2023a Python/3.11.3-GCCcore-12.3.0 CUDA/12.4.0

# For `make`. PyPI's torch is built for CUDA 13, and DeepSpeed and Horovod need it to match nvcc.
export TORCH_INDEX=https://download.pytorch.org/whl/cu126

# This is only where NCCL's ranks find each other. The gradients still go over InfiniBand.
case ${SLURM_JOB_PARTITION:-} in
"") ;; # a login node, whose choice sbatch would pass on to the job
*h100*) export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-eno2np0} ;;
*) export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-eno1np0} ;;
esac

# Only if InfiniBand is broken. It sends the gradients over Ethernet, which is far slower.
# export NCCL_IB_DISABLE=1

# torch.compile fails to write Triton's default cache.
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-/scratch-shared/${USER:-$(id -un)}/triton}

source "$(dirname "${BASH_SOURCE[0]}")/generic.sh" # sets NCCL_DEBUG=WARN
