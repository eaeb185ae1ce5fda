# DETR-R50, the paper's baseline, with DETR's own recipe. Published: 42.0 AP, 62.4 AP50, 41M parameters.
# Differences: DETR starts its ResNet from ImageNet weights, and this preset by itself starts from random ones.
# To score or fine-tune the published model, give facebook/detr-resnet-50 to --resume or --weights.
backbone: resnet50
position_embedding: sine
position_at: attention
enc_layers: 6

weight_decay: 1e-4
lr_backbone: 1e-5
effective_batch: 64
jitter_chance: 0
