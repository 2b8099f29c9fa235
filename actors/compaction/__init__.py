"""Summarise older messages so that a conversation fits the model's context window."""
