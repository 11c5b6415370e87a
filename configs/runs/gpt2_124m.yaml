# GPT-2 124M on 10B tokens. Pass --data=FOLDER, with token files as docs/data.md shows.
layers: 12
heads: 12
width: 768
seq_len: 1024
vocab_size: 50304

batch_size: 16
global_batch_size: 512 # half a million tokens per step
lr: 6e-4
max_steps: 19000
warmup_steps: 700
compile: true
checkpoint_every: 1000
