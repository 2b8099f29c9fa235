"""The public names of the message and model types, for SDK programs and extensions."""

from typing import TYPE_CHECKING

from travis.actors.extensions.types import MUTABLE_CLASSES
from travis.actors.providers.types import Model, Rates
from travis.actors.providers.types import ToolSpec as Tool
from travis.actors.types import messages
from travis.actors.types.messages import Message
from travis.ui.sdk.ai.context import Context

if TYPE_CHECKING:
    from travis.actors.types.messages import (
        AssistantMessage,
        Cost,
        ToolCall,
        ToolResultMessage,
        Usage,
        UserMessage,
    )
    from travis.actors.types.messages import Image as ImageContent
    from travis.actors.types.messages import Text as TextContent
    from travis.actors.types.messages import Thinking as ThinkingContent
else:
    TextContent, ImageContent = MUTABLE_CLASSES[messages.Text], MUTABLE_CLASSES[messages.Image]
    ThinkingContent, ToolCall = (
        MUTABLE_CLASSES[messages.Thinking],
        MUTABLE_CLASSES[messages.ToolCall],
    )
    Usage, Cost = MUTABLE_CLASSES[messages.Usage], MUTABLE_CLASSES[messages.Cost]
    UserMessage = MUTABLE_CLASSES[messages.UserMessage]
    AssistantMessage = MUTABLE_CLASSES[messages.AssistantMessage]
    ToolResultMessage = MUTABLE_CLASSES[messages.ToolResultMessage]


__all__ = [
    "AssistantMessage",
    "Context",
    "Cost",
    "ImageContent",
    "Message",
    "Model",
    "Rates",
    "TextContent",
    "ThinkingContent",
    "Tool",
    "ToolCall",
    "ToolResultMessage",
    "Usage",
    "UserMessage",
]
