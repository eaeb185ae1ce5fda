# WB-DETR(2-8) at patch 32, step 32. Published: 33.9 AP, 61.0 AP50, as aybora/wbdetr quotes the paper; that
# reproduction reached 22.3 AP with 18.3M parameters.
# Differences: ours has 20.8M parameters and the paper's patch tokeniser, which the reproduction lacks. The tokens
# start 32 pixels apart, so LIE-T2T unfolds at stride 1. It has not been trained on COCO.
patch_size: 32
patch_step: 32
