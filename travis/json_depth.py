"""Limit the nesting depth of JSON input.

The parsers accept tens of thousands of levels, but recursive code that walks the result does not.
"""

from itertools import accumulate

MAX_JSON_DEPTH = 100
_DEPTH_DELTAS = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}
_NON_STRUCTURAL_BYTES = bytes(byte for byte in range(256) if byte not in b'"[]{}')


class JsonDepthError(RecursionError, ValueError):
    pass


def check_json_depth[Text: (str, bytes)](text: Text, max_depth: int = MAX_JSON_DEPTH) -> Text:
    """Return `text`, or raise `JsonDepthError` if it nests deeper than `max_depth`."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if data.count(b"[") + data.count(b"{") > max_depth and data.lstrip()[:1] in b"[{":
        structural_bytes = (
            data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NON_STRUCTURAL_BYTES)
        )
        brackets = b"".join(structural_bytes.replace(b'""', b"").split(b'"')[::2])
        if max(accumulate(map(_DEPTH_DELTAS.__getitem__, brackets))) > max_depth:
            raise JsonDepthError(f"it is nested more than {max_depth} deep")
    return text
