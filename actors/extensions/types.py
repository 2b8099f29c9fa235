"""The types that extensions use, and conversions to and from the agent's types.

The agent's messages are frozen. An extension gets mutable copies, which also work with
`dataclasses.replace`. Every value that it returns is validated.
"""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from travis.actors.types import messages
from travis.actors.types.messages import Image, Text
from travis.text import replace_surrogates

ContentBlocks = list[Text | Image]


@dataclasses.dataclass
class AgentToolResult:
    content: ContentBlocks
    details: Any = None
    terminate: bool | None = None
    added_tool_names: list[str] | None = None


@dataclasses.dataclass
class ToolDefinition:
    name: str
    label: str
    description: str
    parameters: dict[str, Any]
    execute: Callable[..., Any]
    prompt_snippet: str | None = None
    prompt_guidelines: Sequence[str] | None = None
    render_shell: str | None = None
    render_call: Callable[..., Any] | None = None
    render_result: Callable[..., Any] | None = None
    execution_mode: str | None = None
    prepare_arguments: Callable[..., Any] | None = None
    source_info: Any = None
    effects: Sequence[str] = ()
    policy_context: Callable[..., Any] | None = None


class AbortSignal:
    """Notifies code on another thread that its call was aborted."""

    def __init__(self) -> None:
        self.aborted = False
        self._callbacks: dict[object, Callable[[], object]] = {}

    def abort(self) -> None:
        self.aborted = True
        for key in list(self._callbacks):
            if callback := self._callbacks.pop(key, None):
                threading.Thread(target=callback, daemon=True).start()

    def add_callback(self, callback: Callable[[], object]) -> Callable[[], object]:
        self._callbacks[key := object()] = callback
        if self.aborted:
            self.abort()
        return lambda: self._callbacks.pop(key, None)


class _MutableStructMeta(msgspec.StructMeta):
    """Makes `isinstance` treat a frozen struct as an instance of its mutable subclass."""

    def __call__(cls, *args: Any, type: object = None, role: object = None, **fields: Any) -> Any:
        return super().__call__(*args, **fields)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.__mro__[1])


def _make_mutable_class(base: Any) -> Any:
    def is_equal(self: Any, other: Any) -> bool:
        return isinstance(other, base) and asdict(self) == asdict(other)

    fields = dataclasses.make_dataclass("_", base.__struct_fields__, init=False, eq=False)
    namespace = {"__dataclass_fields__": vars(fields)["__dataclass_fields__"], "__eq__": is_equal}
    return _MutableStructMeta(
        base.__name__, (base,), namespace | {"__module__": __name__}, frozen=False
    )


_BLOCK_CLASSES = (Text, Image, messages.Thinking, messages.ToolCall)
MUTABLE_CLASSES = {
    base: _make_mutable_class(base)
    for base in (*_BLOCK_CLASSES, messages.Usage, messages.Cost, *messages.Message.__args__)
}


def to_mutable(value: Any) -> Any:
    """Return a mutable deep copy of `value`."""
    if mutable_class := MUTABLE_CLASSES.get(type(value)):
        return mutable_class(**{name: to_mutable(field) for name, field in asdict(value).items()})
    if isinstance(value, list):
        return list(map(to_mutable, value))
    if isinstance(value, dict):
        return {key: to_mutable(item) for key, item in value.items()}
    return value


def to_json_data(value: Any) -> Any:
    """Return `value` as JSON-compatible data, so that saving it cannot fail."""
    return _sanitize_strings(msgspec.to_builtins(value, enc_hook=str))


def _sanitize_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            replace_surrogates(str(key)): _sanitize_strings(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(_sanitize_strings, value))
    return replace_surrogates(value) if isinstance(value, str) else value


def to_frozen(value: Any, target_type: Any) -> Any:
    """Convert `value` to `target_type`. Raise `msgspec.ValidationError` if it does not match."""
    return msgspec.convert(to_json_data(value), target_type)


def to_content_blocks(content: Any) -> ContentBlocks:
    items = [content] if isinstance(content, str) else content
    converted: ContentBlocks = to_frozen(
        [Text(item) if isinstance(item, str) else item for item in items], ContentBlocks
    )
    return converted


def to_mapping(value: Any) -> Mapping[str, Any]:
    """Return a dataclass or mapping `value` as a mapping, and anything else as an empty one."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else {}
