"""The features that every agent gets, in order of registration.

A feature is a function that returns its `AgentConfig` argument with tools, commands and
attachments added. Every start imports all of them, so each loads its implementation lazily.
"""

from collections.abc import Callable

from travis.actors import background_jobs
from travis.actors.agent import AgentConfig
from travis.actors.checkpoints import feature as checkpoints
from travis.actors.extensions import feature as extensions
from travis.actors.journal import feature as journal
from travis.actors.lsp import feature as lsp
from travis.actors.mcp import feature as mcp
from travis.actors.memory import feature as memory
from travis.actors.subagents import feature as subagents

# The order sets the order of tools in a request, of hook handlers, and of starting actors.
FEATURES: tuple[Callable[[AgentConfig], AgentConfig], ...] = (
    extensions.register_feature,
    journal.register_feature,
    lsp.register_feature,
    mcp.register_feature,
    memory.register_feature,
    background_jobs.register_feature,
    subagents.register_feature,
    checkpoints.register_feature,  # last, so that it sees only the tool calls that will run
)


def register_features(config: AgentConfig) -> AgentConfig:
    """Return `config` with every feature in `FEATURES` added."""
    for register_feature in FEATURES:
        config = register_feature(config)
    return config
