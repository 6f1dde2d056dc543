"""Parsing of tables, and selection of their label and split columns."""
