"""The `mcp` tool, which gives the model access to Model Context Protocol servers."""
