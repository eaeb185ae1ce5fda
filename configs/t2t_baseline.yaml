# The plain-T2T baseline that aybora/wbdetr calls WB-DETR(0-4): four layers, none with the gate, at patch 32, step 32.
# Published there: 14.4 AP, 27.0 AP50 after 341 epochs.
# Differences: our N counts the layers that end in T2T, gated or not, so this is N = 4, K = 0, where `--N 0 --K 4`
# has no T2T at all. The reproduction also runs DETR's whole encoder afterwards. Ours has 16.0M parameters and has not
# been trained on COCO.
backbone: t2t
N: 4
K: 0
patch_size: 32
patch_step: 32
