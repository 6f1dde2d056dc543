"""The backend for Keras models and SavedModels: safe loading, and logits, features and gradients from their graphs."""
