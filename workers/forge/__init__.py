"""Issues and pull requests: read a request from a forge, publish accepted work, and watch it."""
