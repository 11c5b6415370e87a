# shellcheck shell=bash
# What every cluster needs. The other sites source this last.

# The virtual environment goes in front of PATH even if it is active, because a Python module that was loaded
# since has taken that place.
source "$(dirname "${BASH_SOURCE[0]}")/../venv.sh"
if [[ $multinode_venv ]]; then
    export VIRTUAL_ENV=$multinode_venv PATH=$multinode_venv/bin:$PATH
fi

# srun does not inherit --cpus-per-task, and would give each rank one core.
if [[ ${SLURM_CPUS_PER_TASK:-} ]]; then
    export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
fi

export NCCL_DEBUG=${NCCL_DEBUG:-WARN} # without this, NCCL fails without saying why
export PYTHONUNBUFFERED=1             # without this, your own prints reach the log late, or never

# torchrun dies of USR1 unless it is told to pass it on, and then to give the ranks time to save.
export PET_SIGNALS_TO_HANDLE=${PET_SIGNALS_TO_HANDLE:-SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1}
export PET_SHUTDOWN_TIMEOUT=${PET_SHUTDOWN_TIMEOUT:-600}
