# Fine-tunes DETR-R50 on a small dataset: --cfg finetune --weights facebook/detr-resnet-50
# The model comes from --weights. On a CPU, `accurate` is far ahead of this: see docs/results.md.
image_size: 320
max_size: 533

epochs: 50
batch_size: 4
effective_batch: 4
lr: 1e-4
lr_backbone: 1e-5
schedule: linear
warmup_steps: 20
eval_every: auto
