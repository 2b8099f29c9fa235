"""Implementation of `travis.ai`: calling models without the agent."""
