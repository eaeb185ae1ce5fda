# RetinaNet for small jobs: ResNet-18 from ImageNet weights (timm/resnet18.a1_in1k), a narrow pyramid, and `quick`'s
# way of suiting itself to the data.
model: retinanet
resnet_depth: 18
pretrained: imagenet
hidden_dim: 64
anchor_size: auto
image_size: auto
max_size: auto

epochs: auto
batch_size: 8
effective_batch: 8
lr: 1e-3
lr_backbone: 2e-4
clip_max_norm: 1
schedule: linear
warmup_steps: 50
augment: mosaic
mosaic: auto
jitter: 0.3
jitter_hue: 0.02
eval_every: auto
