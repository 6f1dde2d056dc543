"""Loading of Keras files and SavedModels without running code from them."""
