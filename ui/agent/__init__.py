"""The agent's flags, its process lifecycle, and its print, JSON and RPC modes."""
