"""One module per provider HTTP API: request builders and response stream parsers."""
