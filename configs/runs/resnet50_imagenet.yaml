# ResNet-50 from scratch on ImageNet. Pass --data=FOLDER, packed as docs/images.md shows.
task: images
model: resnet50
augment: randaugment
mixup: 0.2
cutmix: 1.0
label_smoothing: 0.1

batch_size: 128
global_batch_size: 1024 # 2 nodes x 4 GPUs
sync_batchnorm: false # 128 images on each GPU give good statistics
workers: 15 # of a rank's 16 cores; decoding is what limits the speed
lr: 2e-3
weight_decay: 0.05
beta2: 0.999
epochs: 100
min_lr_ratio: 0
eval_every: 2500 # about two epochs
eval_samples: 0
checkpoint_every: 2500
keep_best: val_accuracy:max
