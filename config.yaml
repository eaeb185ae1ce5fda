# The paper's WB-DETR(2-8) at patch 16, step 8, and its COCO recipe. These values are also the defaults.
# Published: 40.2 AP, from one weak source. Ours has 20.3M parameters and has not been trained on COCO.
# docs/settings.md lists every setting.

coco_path: data/coco

backbone: lie_t2t
N: 2
K: 8
patch_size: 16
patch_step: 8
hidden_dim: 256
position_embedding: sine  # The paper says 1-D, which learns far more slowly: see docs/method.md.
dec_layers: 6
num_queries: 100

epochs: 500
lr_drop: 400
lr: 1e-4
weight_decay: 1e-3
clip_max_norm: 0.1
dropout: 0.1
batch_size: 4
effective_batch: 32
