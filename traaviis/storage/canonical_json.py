"""Read JSON documents with size and depth limits, and encode them canonically or indented.

The messages of `get_field` and the `get_*_list` functions are a stored format: the classic tests
verifier copies them into hashed evidence.
"""

import json
from codecs import BOM_UTF8
from collections.abc import Callable
from pathlib import Path
from typing import Any

from travis.json_depth import check_json_depth
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.safe_paths import read_member

Document = dict[str, Any]

_CANONICAL_ENCODER = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, sort_keys=True, separators=(",", ":")
)
_TYPE_DESCRIPTIONS = {dict: "an object", list: "a list", str: "a string", int: "an integer"}


def encode_canonical_json(value: object) -> bytes:
    """Return the encoding of `value` from which ids are computed."""
    return _encode_utf8(lambda: _CANONICAL_ENCODER.encode(value))


def encode_pretty_json(value: object, *, sort_keys: bool = False) -> bytes:
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, sort_keys=sort_keys, indent=2)
    return _encode_utf8(lambda: encoder.encode(value) + "\n")


def _encode_utf8(serialize: Callable[[], str]) -> bytes:
    try:
        return serialize().encode()
    except UnicodeEncodeError:
        raise Refusal(
            RefusalCode.CANONICAL_ENCODING, "A key or string is not valid Unicode."
        ) from None
    except ValueError:
        raise Refusal(
            RefusalCode.CANONICAL_NON_FINITE, "NaN and infinity cannot be hashed."
        ) from None


def parse_json(data: bytes) -> Any:
    """Return the JSON value in `data`, or raise `ValueError`."""
    try:
        return json.loads(check_json_depth(data.removeprefix(BOM_UTF8)).decode())
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None


def read_document(root: Path, reference: object, code: str) -> Document:
    """Return the JSON object at `reference` in `root`, or raise `Refusal` with `code`."""
    try:
        value = parse_json(read_member(root, reference, code))
    except ValueError as error:
        raise Refusal(code, f"{reference} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise Refusal(code, f"{reference} must contain a JSON object.")
    return value


def get_field[T](document: Document, key: str, expected_type: type[T], code: str) -> T:
    """Return `document[key]`, or `expected_type()` if it is missing or null."""
    value = document.get(key)
    if value is None:
        return expected_type()
    if not isinstance(value, expected_type):
        raise Refusal(code, f'"{key}" must be {_TYPE_DESCRIPTIONS[expected_type]}.')
    return value


def get_string_list(document: Document, key: str, code: str) -> list[str]:
    values = get_field(document, key, list, code)
    if not all(isinstance(value, str) for value in values):
        raise Refusal(code, f'"{key}" must be a list of strings.')
    return values


def get_object_list(document: Document, key: str, code: str) -> list[Document]:
    values = get_field(document, key, list, code)
    if not all(isinstance(value, dict) for value in values):
        raise Refusal(code, f'"{key}" must be a list of objects.')
    return values


def omit_keys(document: Document, *keys: str) -> Document:
    return {key: value for key, value in document.items() if key not in keys}
