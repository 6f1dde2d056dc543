"""The absl binaries. No other package defines flags."""
