"""FairScale: each rank keeps the optimizer state, and in the end the gradients, of some parameters."""
