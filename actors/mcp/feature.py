"""Register the `mcp` tool if `--mcp` or `--tools mcp` is given."""

from travis.actors.agent import AgentConfig
lazy from travis.actors.mcp.proxy import McpProxy


def register_feature(config: AgentConfig) -> AgentConfig:
    requested_tools = config.flags.get("tools")
    if not (
        config.flags.get("mcp") or (isinstance(requested_tools, list) and "mcp" in requested_tools)
    ):
        return config
    return McpProxy(config.project).register_feature(
        config.extend_lists(flag_enabled_tools=["mcp"])
    )
