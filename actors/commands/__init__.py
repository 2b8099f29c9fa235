"""Slash commands. They operate on an agent and do not depend on a user interface."""
