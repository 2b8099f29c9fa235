"""The abort signal and result types of an extension's tool."""

from travis.actors.extensions.types import AbortSignal, AgentToolResult

__all__ = ["AbortSignal", "AgentToolResult"]
