"""The demo, and the studies that `tfrobust reproduce` runs."""
