"""Extensions: the user's own Python, run inside the agent. guide.md specifies the API."""
