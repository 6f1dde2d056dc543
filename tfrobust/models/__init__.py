"""Model loading for all commands: preprocessing, class mapping, their validation, and prediction."""
