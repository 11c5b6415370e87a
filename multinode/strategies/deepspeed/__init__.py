"""DeepSpeed: ZeRO shards the optimizer state (stage 1), the gradients too (2), and the weights too (3)."""
