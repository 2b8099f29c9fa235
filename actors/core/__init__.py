"""The session, model and tool actors, and the agent loop that they run."""
