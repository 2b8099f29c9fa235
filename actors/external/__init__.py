"""Command lines and output parsers of other vendors' agents."""
