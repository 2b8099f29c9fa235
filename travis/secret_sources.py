"""Find secret values in command lines, dotenv files and the settings files of a home directory."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

lazy from dotenv.parser import parse_stream

from travis.credentials import SECRET_PATTERN

# Not .env.example and .env.test, which are committed and hold placeholders.
DOTENV_NAMES = (
    ".env",
    ".env.local",
    ".env.development",
    ".env.development.local",
    ".env.production",
    ".env.production.local",
)
_SECRET_OPTION = r"(?i)[\w-]*(key|token|secret|password)"
_SECRET_ASSIGNMENT = (
    r"(?i:key|token|secret|password|credential|auth|access|refresh)s?"
    r"""["']?(?:[ \t]*+[:=]\s*+|[ \t]++)["']?([\w+][^\s"',;]{11,4000}+)"""
)
# Unlike the name of a model, a file or a variable.
_HIGH_ENTROPY_VALUE = r"(?!.*://)(?:(?=.*\d)(?:(?=.*[a-z])(?=.*[A-Z])|.*[^\W_]{12})|.*[^\W_]{20})"
_URL_WITH_PASSWORD = r"://[^\s/:@]*+:[^\s/@]++@"
_SETTINGS_FILE = r"\.?[^.]*|\.env\..*|.*\.(json|toml|ya?ml|ini|conf|cfg|env|txt|pem|key|token)"
_MAX_SETTINGS_LENGTH = 2**20
_SKIPPED_DIRECTORIES = frozenset({".git", "node_modules", "site-packages"})


def find_argv_secrets(argv: Sequence[str]) -> Iterator[str]:
    """Yield the values of options such as `--api-key VALUE` and `--token=VALUE` in `argv`."""
    options = [pair for pair in pairwise(argv) if pair[0].startswith("-")]
    for name, value in (*options, *(arg.partition("=")[::2] for arg in argv)):
        is_high_entropy = re.fullmatch(r"(?=\D*\d)\S{12,}", value) and not os.path.exists(value)
        if is_high_entropy and re.fullmatch(_SECRET_OPTION, name):
            yield value


def read_dotenv_variables(path: Path) -> list[tuple[str, str]]:
    """Return the (name, value) pairs of the dotenv file `path`. Invalid lines are skipped."""
    bindings = parse_stream(io.StringIO(_read_settings_text(path)))
    return [(binding.key, binding.value) for binding in bindings if binding.key and binding.value]


def iter_settings_files(home_directory: Path) -> Iterator[Path]:
    """Yield the files below `home_directory` whose names suggest settings or credentials."""
    for directory, subdirectories, names in os.walk(home_directory, followlinks=True):
        subdirectories[:] = set(subdirectories) - _SKIPPED_DIRECTORIES
        yield from (Path(directory, name) for name in names if re.fullmatch(_SETTINGS_FILE, name))


def find_file_secrets(path: Path) -> list[str]:
    """Return the keys, tokens and URL passwords in the settings file `path`, of any format."""
    text = _read_settings_text(path)
    # With its name as a prefix, a file that contains only a token parses as an assignment.
    values = re.findall(_SECRET_ASSIGNMENT, f"{path.stem}={text}")
    return [
        *(value for value in values if re.match(_HIGH_ENTROPY_VALUE, value)),
        *(key for key in SECRET_PATTERN.findall(text) if not key.endswith("KEY-----")),
        *re.findall(_URL_WITH_PASSWORD, text),
    ]


def _read_settings_text(path: Path) -> str:
    """Return the start of `path`, or "" if it is not a readable, regular text file."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MAX_SETTINGS_LENGTH)
    return "" if "\0" in text else text
