"""The agent's `handoff` and `workers` tools, and delivery of worker messages to the agent."""
