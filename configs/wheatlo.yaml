# Wheatlo, a one-class YOLOv3 for Global Wheat Detection, with its own recipe. That expects a trained extractor, which
# stays frozen: give --pretrained a run of `wbdetr wheat pretrain`, or a Darknet weights file.
# Differences: the source names no stride and no augmentations, so those are ours, and so is the gradient's limit.
model: wheatlo
out_stride: 16
anchors: 21x24,36x31,49x34,12x23,76x40
num_queries: 200
image_size: 416
max_size: 416

epochs: 60
batch_size: 16
effective_batch: 16
optimizer: sgd
lr: 1e-5
lr_backbone: 0
weight_decay: 1e-3
clip_max_norm: 10000
augment: mosaic
mosaic: 0

# 20 epochs on the first 1,000 images, with equal weights and half of them augmented.
first_stage: 0.33333
first_stage_images: 1000
first_stage_augment: 0.5
# Then 40 on all.
augment_chance: 0.8
bbox_loss_coef: 1.5
class_loss_coef: 1
eos_coef: 0.8
