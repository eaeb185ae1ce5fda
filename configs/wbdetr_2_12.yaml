# WB-DETR(2-12), the paper's largest model. Published: 41.8 AP, 63.2 AP50, 24M parameters (second-hand).
# Differences: ours has 23.4M parameters, uses AdamW for Adam, and settles what the paper leaves open as
# docs/method.md says. It has not been trained on COCO.
K: 12
