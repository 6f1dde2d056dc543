"""The training loop, with its step, optimizers, batches and checkpoints."""
