"""The options of each command, each declared once with its default, parser and help text."""
