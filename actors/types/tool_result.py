"""The result of a tool call."""

from typing import Any

import msgspec

from travis.actors.types.messages import Image, Text


class ToolResult(msgspec.Struct, frozen=True):
    content: list[Text | Image]
    details: Any = None
    is_error: bool = False
    terminate: bool = False  # the agent stops without asking the model again
