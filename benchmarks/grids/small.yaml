# The paper's claims at small scale. Every row is `quick` with the shared settings and a few of its own,
# trained for equal steps.
cfg: quick
steps: 800
settings: {patch_size: 16}
rows:
  base: {}
  plain T2T: {backbone: t2t}
  # Four layers on one grid of stride 16, so that only the number of LIE-T2T merges changes.
  N 0: {N: 0, K: 4, patch_step: 16, out_stride: 16, token_dim: 128}
  N 1: {N: 1, K: 3, patch_step: 16, out_stride: 16, token_dim: 128}
  N 2: {N: 2, K: 2, patch_step: 16, out_stride: 16, token_dim: 128}
  N 3: {N: 3, K: 1, patch_step: 16, out_stride: 16, token_dim: 128}
  patch 8, step 8: {patch_size: 8, patch_step: 8}
  patch 32, step 16: {patch_size: 32, patch_step: 16}
  patch 32, step 32: {patch_size: 32, patch_step: 32}
  softmax: {token_attention: softmax}
  1-D position: {position_embedding: sine1d}
  2-D position: {position_embedding: sine}
