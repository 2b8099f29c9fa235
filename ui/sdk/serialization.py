"""Serialize messages and events for JSON mode, RPC and the SDK."""

import re
import signal
from typing import Any

import msgspec

from travis.actors.agent import Agent
from travis.actors.sessions.entries import to_camel_case
from travis.actors.types import events
from travis.actors.types.messages import AssistantMessage, Message, Text, Thinking, extract_text
from travis.text import replace_surrogates
from travis.ui.cli.output import print_json

Frame = dict[str, Any]
_SECRET_KEYS = {
    *("apikey", "authorization", "credentials", "headers", "password", "providerheaders"),
    *("rawheaders", "refreshtoken", "secret", "token", "accesstoken"),
}


def send_frame(frame: Frame) -> None:
    """Write `frame` to stdout. A closed pipe raises SIGHUP, so the calling actor cannot crash."""
    try:
        print_json(frame)
    except BrokenPipeError:
        signal.raise_signal(signal.SIGHUP)


def serialize_session_identity(agent: Agent) -> Frame:
    log, model = agent.session_state.log, agent.session_state.route.model
    return {
        "sessionId": log.id if log.path else None,
        "cwd": replace_surrogates(str(agent.config.cwd)),
        "model": {"provider": model.provider, "id": model.id},
    }


def serialize_turn_result(reply: AssistantMessage) -> Frame:
    return {"stopReason": reply.stop_reason, "text": extract_text(reply.content)}


def _remove_secret_keys(value: Any, use_camel_case: bool) -> Any:
    """Return a copy of the JSON `value` without the keys in `_SECRET_KEYS`."""
    if isinstance(value, list | tuple):
        return [_remove_secret_keys(item, use_camel_case) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        to_camel_case(key) if use_camel_case else key: _remove_secret_keys(item, use_camel_case)
        for key, item in zip(map(str, value), value.values(), strict=True)
        if re.sub(r"[\W_]", "", key.lower()) not in _SECRET_KEYS
    }


def serialize_message(message: Message) -> Frame:
    frame: Frame = msgspec.to_builtins(message)
    if isinstance(message, AssistantMessage):
        frame["usage"]["cost"]["tiers"] = []
        for block in frame["content"]:
            if "arguments" in block:
                block["arguments"] = _remove_secret_keys(block["arguments"], use_camel_case=False)
    elif "details" in frame:
        frame["details"] = _remove_secret_keys(frame["details"], use_camel_case=True)
    return frame


def serialize_value(value: Any) -> Any:
    """Return `value` as JSON data, with nested messages in their public format."""
    if isinstance(value, Message):
        return serialize_message(value)
    if isinstance(value, list):
        return list(map(serialize_value, value))
    if not isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    pairs = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
    return {name: serialize_value(item) for name, item in pairs}


def serialize_event(event: events.Event) -> Frame:
    if isinstance(event, events.MessageUpdate):
        return _serialize_message_update(event)
    frame: Frame = {"type": event.__struct_config__.tag, **serialize_value(event)}
    if "args" in frame:
        frame["args"] = _remove_secret_keys(frame["args"], use_camel_case=False)
    if isinstance(event, events.ToolUpdate):
        content, details = (
            serialize_value(event.partial_result.content),
            event.partial_result.details,
        )
        frame["partialResult"] = {
            "content": content,
            "details": _remove_secret_keys(serialize_value(details), True),
        }
    if isinstance(event, events.ToolEnd):
        public_result = {
            key: frame["result"][key] for key in ("content", "details", "addedToolNames")
        }
        frame |= {"result": public_result | {"terminate": None}, "reasonCode": None}
    return frame


def _serialize_message_update(event: events.MessageUpdate) -> Frame:
    partial_message = event.partial()
    message, content_index = serialize_message(partial_message), event.content_index
    stream_event = {
        "type": f"{event.block}_{event.phase}",
        "contentIndex": content_index,
        "partial": message,
    }
    match event.phase, partial_message.content[content_index]:
        case "delta", _:
            stream_event["delta"] = event.delta
        case "end", Text(text=text) | Thinking(thinking=text):
            stream_event["content"] = text
        case "end", _:
            stream_event["toolCall"] = message["content"][content_index]
    return {"type": "message_update", "message": message, "assistantMessageEvent": stream_event}
