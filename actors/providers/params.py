"""Define, parse and validate generation parameters."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.json_depth import check_json_depth
from travis.text import replace_surrogates, truncate_to_line

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_NonEmptyString = Annotated[str, Meta(min_length=1)]


class GenerationParams(msgspec.Struct, frozen=True, omit_defaults=True):
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_tokens: Annotated[int, Meta(gt=0, lt=2**31)] | None = None
    timeout_seconds: Annotated[float, Meta(gt=0, lt=2**31)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    parallel_tool_calls: bool | None = None
    tool_choice: _NonEmptyString | None = None
    stop: Annotated[tuple[_NonEmptyString, ...], Meta(min_length=1)] | None = None
    provider_sort: _NonEmptyString | None = None


PARAM_NAMES = GenerationParams.__struct_fields__
_RANGE_DESCRIPTIONS = {
    "temperature": "a number from 0 to 2",
    "top_p": "a number from 0 to 1",
    "max_tokens": "an integer above 0",
    "timeout_seconds": "a number above 0",
    "frequency_penalty": "a number from -2 to 2",
    "presence_penalty": "a number from -2 to 2",
    "seed": "an integer",
    "parallel_tool_calls": "true or false",
    "tool_choice": "auto, required or a tool's name",
    "stop": "a comma-separated list or a JSON array of strings",
    "provider_sort": "a sort order such as price, throughput or latency",
}
BOOLEAN_STRINGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def parse_param(name: str, text: str) -> Any:
    """Parse `text` as the value of the parameter `name`. Raise `invalid_params` on failure."""
    if name not in _RANGE_DESCRIPTIONS:
        valid_names = ", ".join(PARAM_NAMES)
        raise TravisError(
            ErrorCode.INVALID_PARAMS, f"Unknown parameter {name}. Valid names: {valid_names}."
        )
    try:
        return getattr(
            msgspec.convert(
                {name: _convert_param_text(name, replace_surrogates(text).strip())},
                GenerationParams,
            ),
            name,
        )
    except ValueError, KeyError, RecursionError, msgspec.MsgspecError:
        error_message = (
            f'{name} must be {_RANGE_DESCRIPTIONS[name]}, not "{truncate_to_line(text, 60)}".'
        )
        raise TravisError(ErrorCode.INVALID_PARAMS, error_message) from None


def _convert_param_text(name: str, text: str) -> object:
    if text.lower() in ("", "none", "null"):
        raise ValueError(text)
    match name:
        case "stop" if text.startswith("["):
            return msgspec.json.decode(check_json_depth(text))
        case "stop":
            return [sequence.strip() for sequence in text.split(",") if sequence.strip()]
        case "parallel_tool_calls":
            return BOOLEAN_STRINGS[text.lower()]
        case "tool_choice" | "provider_sort":
            return text
        case "max_tokens" | "seed":
            return int(text)
    return float(text)


def merge_params(params: GenerationParams, overrides: Mapping[str, Any]) -> GenerationParams:
    """Return `params` updated by `overrides`, which are validated: they may come from a file."""
    try:
        return msgspec.convert(msgspec.to_builtins(params) | dict(overrides), GenerationParams)
    except msgspec.ValidationError as error:
        raise TravisError(
            ErrorCode.INVALID_PARAMS, f"Invalid generation parameter: {error}."
        ) from None
