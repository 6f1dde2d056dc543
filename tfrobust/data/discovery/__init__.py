"""Discovery of the splits, classes and tables in a directory or archive."""
