"""Model building, the training loop and its callbacks."""
