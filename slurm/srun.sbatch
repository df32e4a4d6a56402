#!/bin/bash
# Several nodes, a task for each GPU: dtrain reads SLURM's variables. Its flags follow the script's name:
#   sbatch slurm/srun.sbatch --recipe resnet50 --data /data/imagenet
#SBATCH --job-name=dtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR2@300
#SBATCH --requeue
#SBATCH --open-mode=append

# An interactive SLURM shell passes these on, and they would not fit this job's nodes.
unset "${!SLURM_CPU_BIND@}" MASTER_ADDR MASTER_PORT
# The first node holds about three open files for each rank.
ulimit -Sn "$(ulimit -Hn)"

# `supervise` requeues the job: after preemption, at the time limit, and after a fault such as a broken GPU.
exec python -m dtrain supervise -- \
    srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 python -m dtrain --requeue "$@"
