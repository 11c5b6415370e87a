"""Horovod: every rank holds everything, as in DDP, and the optimizer averages the gradients."""
