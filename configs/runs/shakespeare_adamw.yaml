# The same goal as shakespeare_muon.yaml, tuned in the same way for AdamW.
# Pass --data=tinyshakespeare.txt. It was tuned for two CPU cores; docs/speed.md has the results.
architecture: llama
layers: 1
heads: 12
width: 96
mlp_width: 192
seq_len: 32
vocab_size: 128 # the text is ASCII

optimizer: adamw
batch_size: 48
lr: 6e-3
beta1: 0.8
beta2: 0.95
max_steps: 440
warmup_steps: 44
schedule: wsd
decay_steps: 264
min_lr_ratio: 0
log_every: 50
eval_every: 0
eval_samples: 0
