#!/bin/bash
# Several nodes, with a torchrun on each. dtrain's flags follow the script's name:
#   sbatch slurm/torchrun.sbatch --recipe resnet50 --data /data/imagenet
#SBATCH --job-name=dtrain
#SBATCH --nodes=2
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

# This script runs on the first node, so a port that is free here is free where rank 0 needs it.
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$(python -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')

# `supervise` requeues the job: after preemption, at the time limit, and after a fault such as a broken GPU.
# dtrain.cluster.torchrun is torchrun, except that it lets its ranks take more than 30 s to stop and save.
exec python -m dtrain supervise -- \
    srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
    bash -c 'exec python -m dtrain.cluster.torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_NNODES" --master-addr="$head" --master-port="$port" \
    --nproc-per-node="${SLURM_GPUS_PER_NODE##*:}" \
    -m dtrain --requeue "$@"
