"""Frozen TensorFlow graphs, and the passes that analyze and rewrite them."""
