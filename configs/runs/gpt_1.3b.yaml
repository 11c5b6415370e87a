# 1.3B parameters on 26B tokens. Pass --data=FOLDER, with token files as docs/data.md shows.
layers: 24
heads: 16
width: 2048
seq_len: 2048
vocab_size: 50304

strategy: fsdp
hybrid_shard: true
batch_size: 4
global_batch_size: 512 # a million tokens per step
lr: 2e-4
max_steps: 25000
warmup_steps: 700
compile: true
