# Wheatlo with no trained extractor. Its own recipe would learn nothing then, so this has AdamW at a higher rate.
model: wheatlo
out_stride: 16
anchors: auto
num_queries: 200
image_size: 416
max_size: 416

epochs: auto
batch_size: 8
effective_batch: 8
lr: 5e-4
clip_max_norm: 0
schedule: linear
warmup_steps: 20
augment: mosaic
mosaic: 0
eval_every: auto

first_stage: 0.33333
augment_chance: 0.8
bbox_loss_coef: 1.5
eos_coef: 0.8
