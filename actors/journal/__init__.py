"""The operation journal, which records the start and end of each request and tool call."""
