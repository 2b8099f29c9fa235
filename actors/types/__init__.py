"""Message, event, hook and UI interface types that the agent's packages share."""
