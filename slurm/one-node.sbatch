#!/bin/bash
# One node, under torchrun. dtrain's flags follow the script's name:
#   sbatch slurm/one-node.sbatch --recipe resnet50 --data /data/imagenet
#SBATCH --job-name=dtrain
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=USR2@300
#SBATCH --requeue
#SBATCH --open-mode=append

# An interactive SLURM shell passes these on, and they would not fit this job's nodes.
unset "${!SLURM_CPU_BIND@}" MASTER_ADDR MASTER_PORT
# The first node holds about three open files for each rank.
ulimit -Sn "$(ulimit -Hn)"

# Through srun, because SLURM's warning goes to a job's steps and not to this shell.
# `supervise` requeues the job: after preemption, at the time limit, and after a fault such as a broken GPU.
# dtrain.cluster.torchrun is torchrun, except that it lets its ranks take more than 30 s to stop and save.
exec python -m dtrain supervise -- \
    srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    python -m dtrain.cluster.torchrun --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
    --nproc-per-node="${SLURM_GPUS_PER_NODE##*:}" \
    -m dtrain --requeue "$@"
