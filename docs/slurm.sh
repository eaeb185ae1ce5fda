#!/usr/bin/env bash
# Trains the paper's model on eight GPUs, and requeues itself until it is done. From the checkout:
#   sbatch docs/slurm.sh [flags for main.py]
# Add your cluster's --partition and --account. Keep one task for each GPU.
#SBATCH --job-name=wbdetr
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-gpu=32G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

# Five minutes before the limit: SIGTERM makes the run save and exit, and then the job goes back in the queue.
save_and_requeue() {
  scancel --signal=TERM "$SLURM_JOB_ID"
  wait "$training" && exit 0 # It was about to finish anyway.
  scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap save_and_requeue USR1

# A requeued job keeps its id, so it finds its own folder, and --resume auto continues there.
# Some releases of SLURM do not pass --cpus-per-task on to srun.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 .venv/bin/python main.py \
  --cfg config.yaml --data data/coco --output_dir "runs/coco-$SLURM_JOB_ID" --resume auto "$@" &
training=$!
wait "$training"
