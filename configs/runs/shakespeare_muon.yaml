# The quickest way that we found to nanoGPT's validation loss of 1.886 on Tiny Shakespeare.
# Pass --data=tinyshakespeare.txt. It was tuned for two CPU cores; docs/speed.md has the results.
architecture: llama
layers: 1
heads: 4
width: 64
mlp_width: 128
seq_len: 32
vocab_size: 128 # the text is ASCII

optimizer: muon
batch_size: 48
lr: 1.6e-2
beta1: 0.9
beta2: 0.99
max_steps: 400
warmup_steps: 40
schedule: wsd
decay_steps: 240
min_lr_ratio: 0
log_every: 50
eval_every: 0
eval_samples: 0
