"""The types and errors that all other packages share. This package imports nothing else from tfrobust."""
