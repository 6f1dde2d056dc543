"""The storage behind an `ImageDataset`."""
