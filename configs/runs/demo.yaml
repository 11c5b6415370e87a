# A GPT of 0.8M parameters on the source of Python's standard library. About a minute on two CPU cores.
seq_len: 64
batch_size: 8
lr: 2e-3
max_steps: 500
eval_every: 100
eval_samples: 256
