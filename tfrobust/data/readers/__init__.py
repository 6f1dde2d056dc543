"""Readers from each file format or dataset object to an `ImageDataset`."""
