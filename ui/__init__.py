"""Command lines, screens, servers and the SDK."""
