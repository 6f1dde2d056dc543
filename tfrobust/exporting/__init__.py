"""Converts a model to a SavedModel or TFLite file that abstains according to a fitted policy."""
