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

# Through srun, because SLURM's warning goes to a job's steps and not to this shell.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    torchrun --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
    --nproc-per-node="${SLURM_GPUS_PER_NODE##*:}" --signals-to-handle=SIGTERM,SIGINT,SIGUSR2 \
    -m dtrain --requeue "$@"
