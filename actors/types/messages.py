"""The messages of a conversation, in the format that session files and machine modes share."""

import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec
from msgspec import field

from travis.redact import redact_registered_secrets, redact_value
from travis.text import replace_surrogates

StopReason = Literal["stop", "length", "toolUse", "error", "aborted"]
INTERRUPTED_CALL_TEXT = (
    "This call was interrupted, and its outcome is unknown: it may have run wholly, in part or "
    "not at all. Look at the current state before you repeat it."
)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class _Block(msgspec.Struct, frozen=True, rename="camel", tag_field="type"):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class Text(_Block, frozen=True, tag="text"):
    text: str
    text_signature: str | None = None


class Thinking(_Block, frozen=True, tag="thinking"):
    thinking: str
    thinking_signature: str | None = None
    redacted: bool | None = False


class Image(_Block, frozen=True, tag="image"):
    data: str
    mime_type: str


class ToolCall(_Block, frozen=True, tag="toolCall"):
    id: str
    name: str
    arguments: dict[str, Any]
    thought_signature: str | None = None


class Cost(msgspec.Struct, frozen=True, rename="camel"):
    input: float = 0.0
    output: float = 0.0
    cache_read: float = 0.0
    cache_write: float = 0.0
    total: float = 0.0


class Usage(msgspec.Struct, frozen=True, rename="camel"):
    """Token counts and cost of one request. `input` excludes cached tokens."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = field(default=0, name="cacheWrite1h")
    total_tokens: int = 0
    cost: Cost = Cost()
    reasoning: int = 0  # the part of `output` that was thinking

    @property
    def prompt_tokens(self) -> int:
        return self.input + self.cache_read + self.cache_write


class _Message(msgspec.Struct, frozen=True, kw_only=True, rename="camel", tag_field="role"):
    timestamp: int = field(default_factory=now_ms)

    @property
    def role(self) -> str:
        return str(self.__struct_config__.tag)


class UserMessage(_Message, frozen=True, tag="user"):
    content: str | list[Text | Image]


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    content: list[Text | Thinking | ToolCall]
    api: str = ""
    provider: str = ""
    model: str = ""
    usage: Usage = Usage()
    stop_reason: StopReason = "stop"
    response_model: str | None = None
    response_id: str | None = None
    diagnostics: Any = None
    error_message: str | None = None

    @property
    def failed(self) -> bool:
        return self.stop_reason in ("error", "aborted")

    @property
    def calls(self) -> list[ToolCall]:
        return [block for block in self.content if isinstance(block, ToolCall)]


class ToolResultMessage(_Message, frozen=True, tag="toolResult"):
    tool_call_id: str
    tool_name: str
    content: list[Text | Image]
    is_error: bool = False
    details: Any = None
    added_tool_names: list[str] | None = None


class CustomMessage(_Message, frozen=True, tag="custom"):
    """Sent to the model as a user message. `custom_type` identifies its origin."""

    custom_type: str
    content: str | list[Text | Image]
    display: bool = True
    details: Any = None


class BashExecution(_Message, frozen=True, tag="bashExecution"):
    """A command that the user ran with `!` or `!!`."""

    command: str
    output: str = ""
    exit_code: int | None = None
    cancelled: bool = False
    truncated: bool = False
    full_output_path: str | None = None
    exclude_from_context: bool | None = False

    @property
    def content(self) -> str:
        exit_text = "cancelled" if self.cancelled else f"exit code {self.exit_code}"
        truncation_note = "[The start is cut.]\n" if self.truncated else ""
        output = f"<output>\n{truncation_note}{self.output}\n</output>"
        return f"I ran `{self.command}` ({exit_text}):\n{output}"


class CompactionSummary(_Message, frozen=True, tag="compactionSummary"):
    summary: str
    tokens_before: int = 0

    @property
    def content(self) -> str:
        preamble = "This summary replaces the earlier conversation. Go on from where it stops."
        return f"{preamble}\n<summary>\n{self.summary}\n</summary>"


class BranchSummary(_Message, frozen=True, tag="branchSummary"):
    summary: str
    from_id: str = "root"

    @property
    def content(self) -> str:
        return (
            f"We tried another way from here, and came back:\n<summary>\n{self.summary}\n</summary>"
        )


Message = (
    UserMessage
    | AssistantMessage
    | ToolResultMessage
    | CustomMessage
    | BashExecution
    | CompactionSummary
    | BranchSummary
)
# The message types that providers accept.
ModelMessage = UserMessage | AssistantMessage | ToolResultMessage


def make_user_message(text: str, images: Iterable[Image] = ()) -> UserMessage:
    return UserMessage([Text(redact_registered_secrets(replace_surrogates(text))), *images])


def redact_input_message[M: Message](message: M) -> M:
    """Return `message` without known secrets, unless the model wrote it.

    A reply must stay exact: its tool calls are executed, and its thinking is signed.
    """
    return message if isinstance(message, AssistantMessage) else redact_value(message)


def is_excluded_from_context(message: Message) -> bool:
    """Return whether `message` must not be sent to any model."""
    return isinstance(message, BashExecution) and bool(message.exclude_from_context)


def get_content_blocks(message: Message) -> Sequence[Any]:
    return [Text(message.content)] if isinstance(message.content, str) else message.content


def extract_text(content: str | Iterable[_Block]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block.text for block in content if isinstance(block, Text))


def to_model_messages(messages: Sequence[Message]) -> list[ModelMessage]:
    """Return `messages` as providers require: one result after each call, and no failed reply."""
    model_messages: list[ModelMessage] = []
    pending_calls: dict[str, ToolCall] = {}
    for message in messages:
        if isinstance(message, ToolResultMessage):
            if pending_calls.pop(message.tool_call_id, None):
                model_messages.append(message)
            continue
        if pending_calls:
            model_messages += map(make_interrupted_result, pending_calls.values())
            pending_calls = {}
        if isinstance(message, UserMessage):
            model_messages.append(message)
        elif not isinstance(message, AssistantMessage):
            if not is_excluded_from_context(message):
                model_messages.append(UserMessage(message.content, timestamp=message.timestamp))
        elif message.content and not message.failed:
            model_messages.append(message)
            pending_calls = {call.id: call for call in message.calls}
    return [*model_messages, *map(make_interrupted_result, pending_calls.values())]


def make_interrupted_result(call: ToolCall) -> ToolResultMessage:
    return ToolResultMessage(call.id, call.name, [Text(INTERRUPTED_CALL_TEXT)], is_error=True)
