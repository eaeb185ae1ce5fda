# Learns a small dataset from a pretrained start: `quick`'s design, with DINOv2's ViT-S (88 MB, downloaded once)
# and our starter weights for the rest. docs/pretrained.md describes both, and how the data settles the `auto` values.
vit: dinov2
pretrained: starter
N: 2
K: 1
patch_size: 8
patch_step: 8
out_stride: 32
token_dim: 64
token_growth: 2.5
hidden_dim: 160
nheads: 5
ffn_ratio: 2
gate_reduction: 32
feature_ratio: 0.5
position_embedding: local
pre_norm: true

decoder: box_aware
decoder_levels: 2
token_samples: 4
affinity_samples: 14
pyramid_layers: 1
dec_layers: 3
dim_feedforward: 320
num_queries: auto
anchor_size: 40
image_size: auto
max_size: auto

epochs: auto
batch_size: 8
effective_batch: 8
optimizer: muon
lr: 3e-3
vit_lr: auto
weight_decay: 0.1
clip_max_norm: 1
schedule: linear
warmup_steps: 100  # With the linear fall, this gives a short run a lower peak.
dropout: 0
redraw_every: 0
augment: mosaic
mosaic: auto
crop: auto
stretch: 1.2
blend: auto
vit_dropout: auto
calm_from: 0.7
jitter: 0.3
jitter_hue: 0.02
set_cost_class: 12
class_loss_coef: 4
near_misses: 4
eval_every: auto
