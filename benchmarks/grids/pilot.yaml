# For pilot.py. config.yaml's decoder, recipe and augmentation, with a model and images small enough for one core.
cfg: config.yaml
settings:
  N: 1
  K: 1
  patch_size: 8
  patch_step: 8
  out_stride: 8  # Or the decoder would see too few columns for their number to matter.
  hidden_dim: 64
  nheads: 4
  ffn_ratio: 2
  dim_feedforward: 128
  dec_layers: 2
  num_queries: 6
  image_size: 64
  max_size: 107
  batch_size: 8
  effective_batch: 8
  lr: 5e-4
  epochs: 5  # 4,000 steps
  lr_drop: 4
  precision: bf16
  redraw_every: 0
rows:
  1-D sine: {position_embedding: sine1d}
  1-D sine, rows of fixed pitch: {position_embedding: sine1d, model: fixed_pitch}
  2-D sine: {position_embedding: sine}
  # Ten redraws, the last of them 100 steps before the end.
  2-D sine, features redrawn: {position_embedding: sine, redraw_every: 390}
  2-D sine, exponents in fp32: {position_embedding: sine, model: fp32_exponents}
