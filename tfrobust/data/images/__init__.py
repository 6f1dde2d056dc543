"""Decoding, resizing, pixel ranges and content hashes of images."""
