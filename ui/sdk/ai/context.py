"""The input of a model request, exported as `travis.ai.types.Context`."""

from collections.abc import Sequence

import msgspec

from travis.actors.providers.types import ToolSpec
from travis.actors.types.messages import Message


class Context(msgspec.Struct):
    messages: Sequence[Message]
    system_prompt: str | None = None
    tools: Sequence[ToolSpec] | None = None
