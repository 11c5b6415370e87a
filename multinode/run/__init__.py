"""What a run leaves: the order of its samples, checkpoints, metrics, and a W&B run."""
