"""Builds the model to train, from a built-in network or a base model."""
