"""Runners for other vendors' agents, over a command line or ACP."""
