# Learns a small dataset from scratch in minutes, on one core: the LIE-T2T encoder with the box-aware decoder.
# With --pretrained starter it starts from weights that we ship, and learns more in that time.
# docs/results.md measures each ingredient, and docs/training.md says how the data settles the `auto` values.
N: 3
K: 1
patch_size: 8
patch_step: 8
out_stride: 32
token_dim: 64
token_growth: 2
hidden_dim: 128
nheads: 4
ffn_ratio: 2
gate_reduction: 32
feature_ratio: 0.5
position_embedding: local
pre_norm: true

decoder: box_aware
decoder_levels: 2
dec_layers: 2
dim_feedforward: 256
num_queries: auto
anchor_size: auto
image_size: auto
max_size: auto

epochs: auto
batch_size: 16
effective_batch: 16
optimizer: muon
lr: 5e-3
weight_decay: 0.2
clip_max_norm: 1
schedule: linear
warmup_steps: 50
dropout: 0
redraw_every: 0
augment: mosaic
mosaic: auto
stretch: 1.3
blend: auto
calm_from: auto
jitter: 0.3
jitter_hue: 0.02
set_cost_class: 12
class_loss_coef: 4
eval_every: auto
