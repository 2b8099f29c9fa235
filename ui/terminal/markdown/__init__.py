"""Streaming Markdown renderer for the terminal."""
