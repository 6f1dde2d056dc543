"""The public functions `check`, `train`, `export` and `monitor`."""
