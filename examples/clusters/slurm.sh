#!/bin/bash
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --requeue --signal=B:TERM@600
#
# Runs job.toml on four Slurm nodes. This script has not been run.
# Slurm sends SIGTERM ten minutes before the time limit, which makes the run write a checkpoint.
# To continue, submit the same script again.
export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(openssl rand -hex 32)
head=$(hostname)
ray start --head --port=6379 --include-dashboard=false
srun --nodes=3 --ntasks=3 --exclude="$head" ray start --address="$head:6379" --block &
until [ "$(ray status | grep -c ' node_')" -ge 4 ]; do sleep 5; done
exec trimtab run job.toml --out /shared/runs/a --resume --set cluster.address="$head:6379"
