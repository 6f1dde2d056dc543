"""Renders results as terminal text, Markdown, HTML and plots."""
