"""Parse the lists and integers that all WRL passes share."""

import re

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode

_MAX_INTEGER_LENGTH = 400


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_integer(text: str | None, name: str, code: str = RefusalCode.WRL_BAD_VALUE) -> int:
    text = (text or "").strip()
    if len(text) > _MAX_INTEGER_LENGTH:
        raise Refusal(
            RefusalCode.WRL_NUMERIC_RANGE, f"{name} has more than {_MAX_INTEGER_LENGTH} digits"
        )
    if not re.fullmatch(r"[+-]?[0-9]+(_[0-9]+)*", text):
        raise Refusal(code, f"{name} must be an integer, not {text!r}")
    return int(text)
