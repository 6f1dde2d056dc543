"""Runs an export on new images, and tests them for drift and for a violation of its guarantee."""
