"""Build an assistant message from the stream events of any provider API."""

import os
from collections.abc import Hashable
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import astuple, replace

from travis.actors.providers.types import Model, ModelContext, Rates, add_usage_cost
from travis.actors.types.events import Listener, MessageUpdate
from travis.actors.types.messages import (
    AssistantMessage,
    Cost,
    StopReason,
    Text,
    Thinking,
    ToolCall,
    Usage,
)
from travis.actors.types.token_estimates import (
    BYTES_PER_TOKEN,
    estimate_message_tokens,
    estimate_text_tokens,
)
from travis.callbacks import ignore
from travis.json_depth import check_json_depth

# The argument key for raw text that was not a JSON object, so that the error can be reported.
UNPARSED_ARGUMENTS_KEY = "__unparsed__"
BlockKind = Literal["text", "thinking", "toolcall"]
TokenCount = Annotated[int, msgspec.Meta(gt=-(2**53), lt=2**53)]  # larger counts cannot be priced


class PartialBlock(msgspec.Struct):
    kind: BlockKind
    index: int
    chunks: list[str] = []
    full_text: str = ""  # used if the provider sends no deltas
    id: str = ""
    name: str = ""
    signature: str = ""
    redacted: bool = False


class ResponseBuilder:
    def __init__(self, model: Model, emit: Listener = ignore) -> None:
        self.model = model
        self.rates: Rates | None = model.cost
        self._emit = emit
        self._failed_attempt_usages: list[Usage] = []  # failed attempts are billed too
        self._parts: dict[Hashable, PartialBlock] = {}
        self.pending_context: ModelContext | None = None  # set while a request is in flight
        self.usage = Usage()
        self.reset()

    def reset(self) -> None:
        self.discard()
        if self.usage != Usage():
            self._failed_attempt_usages.append(self.usage)
        self.usage = Usage()
        self.response_id: str | None = None
        self.response_model: str | None = None
        self.stop_reason: StopReason | None = None  # set when the provider ends the reply

    def discard(self) -> None:
        """Drop the content of a failed reply, but keep its usage, which is billed."""
        if self._parts:
            self._estimate_usage()
        self._parts, self.pending_context = {}, None

    def _estimate_usage(self) -> None:
        """Estimate the usage of an interrupted reply. Most APIs report usage only at the end."""
        if self.pending_context:
            current_usage = (
                self.usage
                if self.usage.prompt_tokens
                else _estimate_prompt_usage(self.pending_context)
            )
            output_text = "".join(
                [*(part.chunks or [part.full_text]) for part in self._parts.values()]
            )
            output_tokens = max(self.usage.output, estimate_text_tokens(output_text))
            self.usage, self.pending_context = (
                replace(current_usage, output=output_tokens, cost=self.usage.cost),
                None,
            )

    def get_or_create_part(self, key: Hashable, kind: BlockKind) -> PartialBlock:
        """Return the block that the stream identifies by `key`, creating it if necessary."""
        if (part := self._parts.get(key)) is None:
            part = self._parts[key] = PartialBlock(kind, len(self._parts))
            self._emit(MessageUpdate(kind, "start", part.index, "", self.build_message))
        return part

    def append_delta(self, key: Hashable, kind: BlockKind, delta: str) -> None:
        part = self.get_or_create_part(key, kind)
        part.chunks.append(delta)
        self._emit(MessageUpdate(kind, "delta", part.index, delta, self.build_message))

    def close(self, used_call_ids: set[str]) -> None:
        """End every block, and give each tool call an id that is not in `used_call_ids`."""
        if self.usage == Usage():
            self._estimate_usage()
        self.pending_context = None
        for part in self._parts.values():
            if part.kind == "toolcall":
                if not part.id or part.id in used_call_ids:
                    part.id = f"call_{os.urandom(12).hex()}"
                used_call_ids.add(part.id)
            self._emit(MessageUpdate(part.kind, "end", part.index, "", self.build_message))

    def build_message(
        self, stop_reason: StopReason | None = None, error: str | None = None
    ) -> AssistantMessage:
        content = [_build_block(part) for part in self._parts.values()]
        stop_reason = stop_reason or self.stop_reason or "stop"
        if stop_reason in ("stop", "toolUse"):
            stop_reason = (
                "toolUse" if any(isinstance(block, ToolCall) for block in content) else "stop"
            )
        elif stop_reason == "aborted":
            self._estimate_usage()
        current_usage = self.usage
        costs = [
            astuple(add_usage_cost(usage, self.rates).cost)
            for usage in (*self._failed_attempt_usages, current_usage)
        ]
        cost = Cost(*map(sum, zip(*costs, strict=True)))
        return AssistantMessage(
            content,
            self.model.api,
            self.model.provider,
            self.model.id,
            replace(
                current_usage,
                total_tokens=current_usage.prompt_tokens + current_usage.output,
                cost=cost,
            ),
            stop_reason,
            response_model=None if self.response_model == self.model.id else self.response_model,
            response_id=self.response_id,
            error_message=error,
        )


def estimate_prompt_tokens(context: ModelContext) -> int:
    tool_tokens = len(msgspec.json.encode(context.tools)) // BYTES_PER_TOKEN
    return (
        estimate_text_tokens(context.system)
        + tool_tokens
        + sum(map(estimate_message_tokens, context.messages))
    )


def _estimate_prompt_usage(context: ModelContext) -> Usage:
    prompt_tokens = estimate_prompt_tokens(context)
    replies = (m for m in reversed(context.messages) if isinstance(m, AssistantMessage))
    last_usage = next((reply.usage for reply in replies), Usage())
    cached_tokens = (
        min(prompt_tokens, last_usage.prompt_tokens)
        if last_usage.cache_read or last_usage.cache_write
        else 0
    )
    return Usage(prompt_tokens - cached_tokens, cache_read=cached_tokens)


def _build_block(part: PartialBlock) -> Text | Thinking | ToolCall:
    text, signature = "".join(part.chunks) or part.full_text, part.signature or None
    if part.kind == "text":
        return Text(text, signature)
    if part.kind == "thinking":
        return Thinking(text, signature, part.redacted)
    try:
        arguments = msgspec.json.decode(check_json_depth(text.strip() or "{}"), type=dict[str, Any])
    except msgspec.DecodeError, RecursionError:
        arguments = {UNPARSED_ARGUMENTS_KEY: text[:2000]}
    return ToolCall(part.id, part.name, arguments, signature)
