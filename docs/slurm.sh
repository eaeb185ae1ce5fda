#!/usr/bin/env bash
# Trains the paper's model on two nodes, and requeues itself until it is done. From the checkout: sbatch docs/slurm.sh
#SBATCH --job-name=wbdetr
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# A requeued job keeps its id, so it finds its own folder, and --resume auto continues there.
srun .venv/bin/torchrun --nnodes="$SLURM_NNODES" --nproc_per_node=4 \
  --rdzv_backend=c10d --rdzv_endpoint="$first_node:29500" --rdzv_id="$SLURM_JOB_ID" \
  main.py --cfg config.yaml --data data/coco --output_dir "runs/coco-$SLURM_JOB_ID" --resume auto &
training=$!

# Five minutes before the limit: SIGTERM makes the run save and exit, and then the job goes back in the queue.
save_and_requeue() {
  scancel --signal=TERM "$SLURM_JOB_ID"
  wait "$training"
  scontrol requeue "$SLURM_JOB_ID"
}
trap save_and_requeue USR1
wait "$training"
