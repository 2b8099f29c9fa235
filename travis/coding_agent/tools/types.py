"""The types with which an extension defines a tool."""

from travis.actors.extensions.types import ToolDefinition

__all__ = ["ToolDefinition"]
