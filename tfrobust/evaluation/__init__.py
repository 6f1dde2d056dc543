"""Runs the checks on each model, and analyzes their results."""
