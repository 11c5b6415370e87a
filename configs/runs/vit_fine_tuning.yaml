# Fine-tune a ViT-B/16 that was pretrained on ImageNet-21k. Pass --data=FOLDER, with your own classes.
task: images
model: vit_base_patch16_224.augreg_in21k
weights: pretrained
augment: randaugment
min_crop: 0.3
mixup: 0.2
label_smoothing: 0.1

batch_size: 32
global_batch_size: 256
lr: 1e-4
weight_decay: 0.05
beta2: 0.999
epochs: 10
min_lr_ratio: 0
eval_samples: 0
keep_best: val_accuracy:max
