"""Running on SLURM: submitting, requeueing, and seeing how runs are doing."""
