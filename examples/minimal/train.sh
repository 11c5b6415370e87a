#!/bin/bash
#SBATCH --time=00:10:00
#SBATCH --partition=gpu_a100
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4  # one process per GPU

# Activate an environment that has torch, and from this folder: sbatch train.sh

# Where the ranks meet, and how many they are. Each job has its own port.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS

# Without srun, one process would start, and wait for the other seven.
srun --kill-on-bad-exit python train.py
