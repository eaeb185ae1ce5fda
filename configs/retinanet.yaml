# RetinaNet-R50 with the usual "1x" recipe for COCO, from ImageNet weights (timm/resnet50.a1_in1k). Not run on COCO here.
# Differences: one cut of the rate, not two; DETR's scales and crops; and a limit on the gradient.
model: retinanet
resnet_depth: 50
pretrained: imagenet
hidden_dim: 256
anchor_size: 64

epochs: 12
lr_drop: 9
batch_size: 2
effective_batch: 16
optimizer: sgd
lr: 0.01
lr_backbone: 0.01
weight_decay: 1e-4
warmup_steps: 500
clip_max_norm: 10
jitter_chance: 0
