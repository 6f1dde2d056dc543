"""Sources of images, all read into `ImageDataset`."""
