"""Prompt construction: the system prompt, user input, skills and templates."""
