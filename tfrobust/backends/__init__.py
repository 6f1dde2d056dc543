"""Runtimes that execute models. Each opens a model as a `core.model.Model`."""
