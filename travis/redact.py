"""Replace secrets with a placeholder before text reaches a provider, session, log or report.

`process_redactor` knows every secret that this process has read, and the module-level functions
use it. An eval episode has a `Redactor` of its own, so that what it saves is reproducible.
"""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, cast
lazy import json
lazy from base64 import b64encode
lazy from urllib.parse import quote, quote_plus, unquote

lazy import msgspec

lazy from travis import credentials, secret_sources

REDACTED_PLACEHOLDER = "[redacted]"
# A value that only its context identifies as a secret. Group 1 or 2 is that context.
_CONTEXTUAL_SECRET_PATTERN = (
    r"""(?i)(["'](?:(?:x-)?api[_-]?key|(?:access|refresh|id|session)[_-]?token|authorization"""
    r"""|client[_-]?secret|password)\\?["']: ?\\?["'])[^"'\\]{8,}+"""
    r"""|(://[^\s/:@]{0,200}+:)[^\s/@]{1,500}+(?=@)"""
)
# How `env`, `export -p`, a dotenv file, JSON, Python and Node.js print a variable.
_ASSIGNMENT_PREFIXES = ("{}=", '{}="', "{}='", '"{}": "', '"{}":"', "'{}': '", "{}: '")
# Encoders and terminals wrap long lines, and JSON escapes those line breaks.
_OPTIONAL_WHITESPACE = rb"(?:[ \t\r\n]|\\[rn])*+"
_MIN_FRAGMENT_LENGTH = 4
_CACHED_TEXT_LENGTHS = range(1000, 2**20)
_MAX_SMALL_VALUE_BYTES = 8192
_MAX_RECORDED_LINES = 1000
_MAX_RECORDED_LINE_LENGTH = 1000


class Redactor:
    """A set of known secrets, and the operations that remove them from text. Thread-safe."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()  # distinctive values, which are redacted in any context
        self._replacements: dict[str, str] = {}
        self._sorted_replacements: list[tuple[str, str]] = []
        self._last_result: tuple[str, list[tuple[str, str]]] = ("", [])
        self._encodings: dict[str, set[bytes]] = {}
        self._seen_variables: set[tuple[str, str]] = set()
        self._dotenv_versions: dict[str, tuple[int, int]] = {}
        self._redacted_lines: deque[str] = deque(maxlen=_MAX_RECORDED_LINES)

    def add_secret(self, secret: str) -> None:
        """Redact `secret` from now on, unless it is a short or ordinary word such as `ollama`."""
        secret = secret.strip()
        if secret in self._secrets or not credentials.is_distinctive(secret):
            return
        self._add_replacement("", secret, "")
        self._secrets.add(secret)
        # Tools print a multi-line key one line at a time, or with other line endings.
        for line in re.split(r"\n|\\n", secret):
            if re.fullmatch(r"[\w+/=-]{16,}", line.strip()):
                self.add_secret(line)

    def add_variables(self, variables: Mapping[str, str], public_text: str = "") -> None:
        """Redact the credentials in `variables`, and the passwords in their URLs and DSNs.

        A value that is not distinctive, or that occurs in `public_text`, is redacted only in
        its context: after the variable's name, or inside the URL.
        """
        for name, value in variables.items():
            if (name, value) in self._seen_variables:
                continue
            if credentials.is_named_secret(name, value):
                if credentials.is_distinctive(value) and value not in public_text:
                    self.add_secret(value)
                elif len(value) >= _MIN_FRAGMENT_LENGTH:
                    for prefix in _ASSIGNMENT_PREFIXES:
                        self._add_replacement(prefix.format(name), value, "")
            if credentials.has_secret_shape(value):
                self._add_embedded_secrets(value, public_text)
            self._seen_variables.add((name, value))

    def add_dotenv(self, path: Path | str) -> None:
        """Redact the credentials in the dotenv file `path`, if it exists and has changed."""
        try:
            stat_result = os.stat(path)
        except OSError:
            return
        version = (stat_result.st_mtime_ns, stat_result.st_size)
        if self._dotenv_versions.get(str(path)) != version:
            for name, value in secret_sources.read_dotenv_variables(Path(path)):
                self.add_variables({name: value}, public_text=str(path))
            self._dotenv_versions[str(path)] = version

    def add_settings_file(self, path: Path) -> bool:
        """Redact the secrets in the settings file `path`. Return whether it has any."""
        secrets = secret_sources.find_file_secrets(path)
        for secret in secrets:
            self._add_embedded_secrets(secret)
            if "://" not in secret:
                self.add_secret(secret.removeprefix("Bearer "))
        return bool(secrets)

    def _add_embedded_secrets(self, value: str, public_text: str = "") -> None:
        for key in credentials.SECRET_PATTERN.findall(value):
            if not key.endswith("KEY-----"):
                self.add_secret(key.removeprefix("Bearer "))
        for prefix, secret, suffix in credentials.find_embedded_secrets(value):
            if credentials.is_distinctive(secret) and secret not in public_text:
                self.add_secret(secret)
                self.add_secret(unquote(secret))
            else:
                self._add_replacement(prefix, secret, suffix)
            if prefix.startswith("://"):  # as `curl -v` prints it in an Authorization header
                user_info = os.fsencode(unquote(prefix.removeprefix("://") + secret))
                self._add_replacement("Basic ", b64encode(user_info).decode(), "")

    def _add_replacement(self, prefix: str, secret: str, suffix: str) -> None:
        spellings = {secret}
        if not re.fullmatch(r"[\w.-]+", secret, re.ASCII):
            escaped = _escape_json(secret)
            spellings |= {escaped, _escape_json(escaped), escaped.replace("/", r"\/")}
            spellings |= {_escape_json(secret, ensure_ascii=False), repr(secret)[1:-1]}
            spellings |= {quote(os.fsencode(secret), safe=safe) for safe in ("", "/")}
        for spelling in spellings:
            self._replacements[prefix + spelling + suffix] = prefix + REDACTED_PLACEHOLDER + suffix

    def _get_replacements(self) -> list[tuple[str, str]]:
        """Return (text, replacement) pairs, longest first: one secret may contain another."""
        if len(self._sorted_replacements) != len(self._replacements):
            self._sorted_replacements = sorted(
                self._replacements.copy().items(), key=lambda item: (-len(item[0]), item[0])
            )
        return self._sorted_replacements

    def contains_secret(self, text: str) -> bool:
        """Return whether `text` contains a distinctive secret."""
        return bool(self.find_secrets(text))

    def find_secrets(self, text: str) -> list[str]:
        """Return the distinctive secrets that `text` contains."""
        return [secret for secret in self._secrets.copy() if secret in text]

    def redact(self, text: str) -> str:
        """Return `text` without the known secrets. Nothing else changes, so it suits code."""
        replacements, redacted_text = self._get_replacements(), text
        # A tool result is checked at several points on its way to the history. Search it once.
        last_text, last_replacements = self._last_result
        if text is last_text and replacements is last_replacements:
            return text
        for secret, replacement in replacements:
            redacted_text = redacted_text.replace(secret, replacement)
        if redacted_text != text:
            self._record_redacted_lines(text, redacted_text)
        if len(text) in _CACHED_TEXT_LENGTHS:
            self._last_result = (redacted_text, replacements)
        return redacted_text

    def redact_all(self, text: str) -> str:
        """Return `text` without the known secrets, and without whatever has a secret's shape."""
        return re.sub(
            _CONTEXTUAL_SECRET_PATTERN,
            lambda match: (match[1] or match[2]) + REDACTED_PLACEHOLDER,
            credentials.SECRET_PATTERN.sub(REDACTED_PLACEHOLDER, self.redact(text)),
        )

    def redact_excerpt(self, text: str, *, cut_start: bool = False, cut_end: bool = False) -> str:
        """Redact `text`, which was cut from a longer text at its start, its end or both.

        The part of a secret that touches a cut is redacted too.
        """
        text = self.redact(text)
        if not (cut_start or cut_end) or len(text) < _MIN_FRAGMENT_LENGTH:
            return text
        secrets = [s for s, new in self._get_replacements() if new == REDACTED_PLACEHOLDER]
        if cut_start and cut_end and any(text in secret for secret in secrets):
            return REDACTED_PLACEHOLDER
        if cut_start and (length := max((_count_overlap(s, text) for s in secrets), default=0)):
            text = REDACTED_PLACEHOLDER + text[length:]
        if cut_end and (length := max((_count_overlap(text, s) for s in secrets), default=0)):
            text = text[:-length] + REDACTED_PLACEHOLDER
        return text

    def redact_value[T](self, value: T) -> T:
        """Return `value` with each string in its lists, dicts and Structs redacted.

        If nothing needs redaction, return `value` itself.
        """
        if not self._replacements or self._is_small_and_clean(value):
            return value
        return cast(T, self._redact_nested(value))

    def _is_small_and_clean(self, value: object) -> bool:
        """Search all strings of `value` at once, which is much faster than visiting each."""
        try:
            data = msgspec.msgpack.encode(value)  # it contains each string as plain UTF-8
        except TypeError, ValueError, OverflowError, msgspec.EncodeError:
            return False
        # `redact` searches a long text only once, however often it is checked.
        return len(data) <= _MAX_SMALL_VALUE_BYTES and not any(
            secret.encode(errors="replace") in data for secret, _ in self._get_replacements()
        )

    def _redact_nested(self, value: Any) -> Any:
        redacted_value: Any
        if type(value) is str:
            redacted_value = self.redact(value)
        elif type(value) in (list, tuple):
            redacted_value = type(value)(map(self._redact_nested, value))
        elif type(value) is dict:
            redacted_value = {
                self._redact_nested(key): self._redact_nested(item) for key, item in value.items()
            }
        elif field_names := getattr(type(value), "__struct_fields__", None):
            fields = {name: getattr(value, name) for name in field_names}
            redacted_fields = self._redact_nested(fields)
            return value if redacted_fields is fields else value.__replace__(**redacted_fields)
        else:
            return value
        return value if redacted_value == value else redacted_value

    def redact_chunks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the bytes of `chunks` without the known secrets, which may span chunks."""
        replacements = [(os.fsencode(s), os.fsencode(new)) for s, new in self._get_replacements()]
        overlap_size, buffer = max((len(secret) for secret, _ in replacements), default=1), b""
        for chunk in chunks:
            buffer += chunk
            for secret, replacement in replacements:
                buffer = buffer.replace(secret, replacement)
            yield buffer[:-overlap_size]
            buffer = buffer[-overlap_size:]
        yield buffer

    def redact_encoded(self, data: bytes, public_content: bytes = b"") -> bytes:
        """Return `data` without the known secrets, even if line-wrapped or in Base64 or hex.

        A secret that `public_content` contains is kept. This is slower than `redact`.
        """
        if not self._replacements:
            return data
        for secret in self._secrets - self._encodings.keys():
            encodings = map(_strip_whitespace, _iter_encodings(os.fsencode(secret)))
            self._encodings[secret] = {encoding for encoding in encodings if len(encoding) >= 8}
        stripped_data, stripped_public = _strip_whitespace(data), _strip_whitespace(public_content)
        all_encodings = {*encodings for encodings in self._encodings.copy().values()}
        for encoding in sorted(all_encodings, key=lambda encoding: (-len(encoding), encoding)):
            if encoding in stripped_data and encoding not in stripped_public:
                pattern = _OPTIONAL_WHITESPACE.join(re.escape(bytes([byte])) for byte in encoding)
                data = re.sub(pattern, REDACTED_PLACEHOLDER.encode(), data)
        for secret, replacement in self._get_replacements():
            if _strip_whitespace(os.fsencode(secret)) not in stripped_public:
                data = data.replace(os.fsencode(secret), os.fsencode(replacement))
        return data

    def redact_argv(self, argv: Sequence[str]) -> list[str]:
        """Return `argv` without secrets, and redact the values of its key options from now on."""
        for secret in secret_sources.find_argv_secrets(argv):
            self.add_secret(secret)
        return list(map(self.redact_all, argv))

    def would_write_placeholder(self, old_text: str, new_text: str) -> bool:
        """Return whether replacing `old_text` by `new_text` puts a placeholder for a secret.

        That is so if it adds a placeholder to a text with a secret, or adds a line that an
        earlier redaction produced.
        """
        if REDACTED_PLACEHOLDER not in new_text:
            return False
        if new_text.count(REDACTED_PLACEHOLDER) > old_text.count(REDACTED_PLACEHOLDER) and any(
            secret in old_text for secret, _ in self._get_replacements()
        ):
            return True
        added_lines = _find_placeholder_lines(new_text) - _find_placeholder_lines(old_text)
        return not added_lines.isdisjoint(self._redacted_lines.copy())

    def _record_redacted_lines(self, text: str, redacted_text: str) -> None:
        new_lines = _find_placeholder_lines(redacted_text) - _find_placeholder_lines(text)
        self._redacted_lines.extend(
            line
            for line in new_lines
            if len(REDACTED_PLACEHOLDER) < len(line) <= _MAX_RECORDED_LINE_LENGTH
        )


def _find_placeholder_lines(text: str) -> set[str]:
    return {line.strip() for line in text.splitlines() if REDACTED_PLACEHOLDER in line}


def _count_overlap(left: str, right: str) -> int:
    """Return the length of the longest suffix of `left` that starts `right`, or 0 if too short."""
    anchor = right[:_MIN_FRAGMENT_LENGTH]
    index = left.find(anchor, max(0, len(left) - len(right)))
    while index >= 0 and not right.startswith(left[index:]):
        index = left.find(anchor, index + 1)
    return len(left) - index if index >= 0 else 0


def _escape_json(text: str, ensure_ascii: bool = True) -> str:
    return json.dumps(text, ensure_ascii=ensure_ascii)[1:-1]


def _iter_encodings(secret: bytes) -> Iterator[bytes]:
    yield secret
    for text in (secret.hex(), secret.hex().upper(), _escape_json(os.fsdecode(secret))):
        yield text.encode()
    for text in (quote(secret), quote(secret, safe=""), quote_plus(secret)):
        yield text.encode()
    for offset in range(3):
        # Base64 depends on the secret's offset, and its ends depend on the adjacent bytes.
        stable_slice = slice((offset * 4 + 2) // 3, (offset + len(secret)) * 4 // 3)
        for altchars in (b"+/", b"-_"):
            yield b64encode(bytes(offset) + secret, altchars)[stable_slice]


def _strip_whitespace(data: bytes) -> bytes:
    return data.replace(b"\\n", b"").replace(b"\\r", b"").translate(None, b" \t\r\n")


process_redactor = Redactor()
register_secret = process_redactor.add_secret
redact_registered_secrets = process_redactor.redact
redact_all_secrets = process_redactor.redact_all
redact_excerpt = process_redactor.redact_excerpt
redact_value = process_redactor.redact_value


def register_project_secrets(directory: Path | str) -> None:
    """Redact the credentials in the environment and in the dotenv files that apply in `directory`.

    A repeated call reads only what has changed.
    """
    # A password that is also a directory name must not be redacted in every path.
    process_redactor.add_variables(os.environ, public_text=str(directory))
    for path in _list_dotenv_paths(str(directory)):
        process_redactor.add_dotenv(path)


@lru_cache(8)
def _list_dotenv_paths(directory: str) -> list[str]:
    local_paths = [f"{directory}/{name}" for name in secret_sources.DOTENV_NAMES]
    return local_paths + [f"{parent}/.env" for parent in Path(directory).parents]
