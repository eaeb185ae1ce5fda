# The paper's grid, with its own decoder and its 500 epochs. Not yet run.
cfg: config
rows:
  WB-DETR(2-8): {}
  WB-DETR(2-12): {K: 12}
  plain T2T: {backbone: t2t}
  # At step 32 every merge keeps the stride, so that only their number changes.
  N 0: {N: 0, K: 10, patch_size: 32, patch_step: 32}
  N 1: {N: 1, K: 9, patch_size: 32, patch_step: 32}
  N 2 (patch 32, step 32): {N: 2, K: 8, patch_size: 32, patch_step: 32}
  N 3: {N: 3, K: 7, patch_size: 32, patch_step: 32}
  patch 32, step 16: {patch_size: 32, patch_step: 16}
  patch 16, step 16: {patch_step: 16}
  softmax: {token_attention: softmax}
  1-D position: {position_embedding: sine1d}
  features redrawn: {redraw_every: 1000}
