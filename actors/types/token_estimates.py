"""Token estimates, context budgets and truncation points. These functions do no I/O."""

import re
from collections.abc import Sequence

import msgspec

from travis.actors.types.messages import (
    AssistantMessage,
    Image,
    Message,
    ModelMessage,
    Text,
    ToolResultMessage,
    extract_text,
    is_excluded_from_context,
)

BYTES_PER_TOKEN = 4
_IMAGE_TOKENS = 1200
_MIN_TRIGGER_TOKENS = 64_000
# The limit in the context overflow errors of llama.cpp, OpenAI, vLLM, Anthropic and Google.
_CONTEXT_WINDOW_PATTERN = (
    r"(?:context size \(|context length (?:is|of) |tokens > |tokens allowed \()(\d{3,8})\b"
)


class ContextBudget(msgspec.Struct, frozen=True):
    window: int
    usable_tokens: int  # for the prompt
    trigger_tokens: int
    density: float = 1  # actual tokens per estimated token, inferred from an overflow error

    @property
    def tail_tokens(self) -> int:
        return self.trigger_tokens // 5

    @property
    def max_result_tokens(self) -> int:
        return int(self.trigger_tokens * 0.3 / self.density)


def compute_context_budget(
    window: int, max_output_tokens: int, density: float = 1
) -> ContextBudget:
    # Many models state an output limit as large as their window, leaving no prompt tokens.
    usable_tokens = window - (
        max_output_tokens if max_output_tokens <= window // 2 else window // 4
    )
    trigger_tokens = max(
        usable_tokens // 2 if window >= 512_000 else usable_tokens * 3 // 4, _MIN_TRIGGER_TOKENS
    )
    return ContextBudget(
        window,
        usable_tokens,
        trigger_tokens if trigger_tokens < usable_tokens else usable_tokens * 85 // 100,
        density,
    )


def parse_context_window(error: str) -> int | None:
    window_match = re.search(_CONTEXT_WINDOW_PATTERN, error)
    return int(window_match[1]) if window_match else None


def estimate_text_tokens(text: str) -> int:
    return -(-len(text if text.isascii() else text.encode(errors="replace")) // BYTES_PER_TOKEN)


def estimate_message_tokens(message: Message, max_result_tokens: int = 2**31) -> int:
    if is_excluded_from_context(message) or (
        isinstance(message, AssistantMessage) and message.failed
    ):
        return 0
    content = message.content
    if isinstance(message, AssistantMessage):
        return 4 + len(msgspec.json.encode(content)) // BYTES_PER_TOKEN
    text_tokens = estimate_text_tokens(extract_text(content))
    image_count = 0 if isinstance(content, str) else sum(isinstance(b, Image) for b in content)
    text_tokens = (
        min(text_tokens, max_result_tokens)
        if isinstance(message, ToolResultMessage)
        else text_tokens
    )
    return 4 + text_tokens + image_count * _IMAGE_TOKENS


def truncate_middle(text: str, max_tokens: int, hint: str = "") -> str:
    """Return the start and the end of `text`, in about `max_tokens` tokens."""
    if (token_count := estimate_text_tokens(text)) <= max_tokens:
        return text
    half_length = max(len(text) * max_tokens // token_count // 2, 1)
    marker = f"[{len(text) - 2 * half_length:,} characters left out.{hint}]"
    return f"{text[:half_length]}\n{marker}\n{text[-half_length:]}"


def truncate_tool_result(message: ModelMessage, max_tokens: int) -> ModelMessage:
    """Return `message`, truncated to `max_tokens` if it is a tool result. The log is unchanged."""
    if not isinstance(message, ToolResultMessage) or estimate_message_tokens(message) <= max_tokens:
        return message
    text = truncate_middle(
        extract_text(message.content), max_tokens, " To see them, ask for a smaller part."
    )
    images = [block for block in message.content if isinstance(block, Image)]
    return msgspec.structs.replace(message, content=[Text(text), *images])


def find_cut_index(
    messages: Sequence[Message],
    token_counts: Sequence[int],
    tail_tokens: int,
    max_last_step_tokens: int,
) -> int:
    """Return the index of the first message that compaction keeps verbatim.

    The index is never between a tool call and its result. The kept messages total about
    `tail_tokens`. The last step alone may use `max_last_step_tokens`, and an unanswered prompt is
    kept whatever its size.
    """
    cut_index, total_tokens, has_reply, is_inside_tool_step = len(messages), 0, False, False
    for index in reversed(range(len(messages))):
        message = messages[index]
        total_tokens += token_counts[index]
        if isinstance(message, ToolResultMessage):
            has_reply = is_inside_tool_step = True
            continue
        if isinstance(message, AssistantMessage) and not message.failed:
            has_reply, is_inside_tool_step = True, False
        if is_inside_tool_step or not token_counts[index]:
            continue
        is_last_step = cut_index == len(messages)
        if total_tokens > (max_last_step_tokens if is_last_step else tail_tokens) and (
            has_reply or not is_last_step
        ):
            break
        cut_index = index
    return cut_index
