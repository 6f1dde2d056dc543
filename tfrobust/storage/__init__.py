"""The output directory, the result cache, and the schemas and migrations of stored formats."""
