"""Decode terminal input bytes into keys, using urwid's key names."""

import re
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import NamedTuple

lazy import urwid.display.escape

MAX_PASTE_BYTES = 8 * 2**20
_PASTE_END = b"\x1b[201~"
_MAX_KEY_BYTES = 64
# Kitty's protocol sends key:shifted:base, where base is the key at that position in the US layout.
_ALTERNATE_KEYS_PATTERN = rb"\x1b\[(?P<key>\d+):\d*(?::(?P<base>\d+))?(?=[\d;:]*u)"
_KEY_ALIASES = {"alt": "meta", "escape": "esc", "return": "enter", "pageup": "page up"}
_KEY_ALIASES |= {"pagedown": "page down"}


class Key(NamedTuple):
    name: str  # a character, a name such as "ctrl a", "paste", or "long paste" if too large
    data: str  # the raw sequence, or the pasted text


def normalize_key_name(shortcut: str) -> str:
    """Convert a shortcut such as `Ctrl+R` to its urwid name, `ctrl r`."""
    *modifiers, key = (
        _KEY_ALIASES.get(part, part) for part in shortcut.lower().replace(" ", "").split("+")
    )
    return " ".join([*(name for name in ("shift", "meta", "ctrl") if name in modifiers), key])


@cache
def load_key_tables() -> ModuleType:
    """Import urwid's key tables. This takes about 0.1 s, so it follows the first frame."""
    urwid.set_encoding("utf-8")
    return urwid.display.escape


class KeyDecoder:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._paste_buffer: bytearray | None = None

    @property
    def has_partial_key(self) -> bool:
        """Whether the buffer holds either Escape or the start of a longer sequence."""
        return bool(self._buffer) and self._paste_buffer is None

    def feed(self, data: bytes) -> Iterator[Key]:
        """Yield the complete keys in `data`. Empty `data` flushes a partial key."""
        self._buffer += data
        while self._buffer:
            keys = (
                self._decode_key(bool(data))
                if self._paste_buffer is None
                else self._decode_paste(self._paste_buffer)
            )
            if keys is None:
                return
            yield from keys

    def _decode_key(self, expect_more_input: bool) -> list[Key] | None:
        if match := re.match(_ALTERNATE_KEYS_PATTERN, self._buffer[:_MAX_KEY_BYTES]):
            # Shortcuts are named by Latin letters, so use the US layout's key for any other.
            key_code = match["base"] if match["base"] and int(match["key"]) > 127 else match["key"]
            self._buffer[: match.end()] = b"\x1b[" + key_code
        codes, tables = list(self._buffer[:_MAX_KEY_BYTES]), load_key_tables()
        try:
            names, remaining_codes = tables.process_keyqueue(
                codes, expect_more_input and len(codes) < _MAX_KEY_BYTES
            )
        except tables.MoreInputRequired:
            return None
        consumed_count = len(codes) - len(remaining_codes)
        raw_sequence = self._buffer[:consumed_count].decode(errors="replace")
        del self._buffer[:consumed_count]
        if "begin paste" in names:
            self._paste_buffer = bytearray()
        names = ["ctrl j"] if raw_sequence == "\n" else names
        return [
            Key(name, raw_sequence)
            for name in names
            if isinstance(name, str) and name != "begin paste"
        ]

    def _decode_paste(self, paste_buffer: bytearray) -> list[Key] | None:
        end = self._buffer.find(_PASTE_END)
        content_length = end if end >= 0 else max(0, len(self._buffer) - len(_PASTE_END))
        paste_buffer += self._buffer[:content_length][: MAX_PASTE_BYTES + 1 - len(paste_buffer)]
        del self._buffer[:content_length]
        if end < 0:
            return None
        del self._buffer[: len(_PASTE_END)]
        self._paste_buffer = None
        if len(paste_buffer) > MAX_PASTE_BYTES:
            return [Key("long paste", "")]
        text = paste_buffer.decode(errors="replace")
        return [Key("paste", text.replace("\r\n", "\n").replace("\r", "\n"))]
