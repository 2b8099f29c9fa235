"""The ORS and MCP servers of `trvs serve`, and the MCP server of `travis234 mcp`."""
