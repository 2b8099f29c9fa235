"""Parser for the YAML front matter of a Markdown file."""

import re
from pathlib import Path
from typing import Any

lazy import yaml

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import read_config

_FRONT_MATTER_PATTERN = r"\A\s*---[ \t]*\n(.*?)^---[ \t]*$\n?"


def read_front_matter(path: Path) -> tuple[dict[str, Any], str]:
    """Return (the front matter of `path` with every scalar as a string, the body)."""
    text = read_config(path)
    if not (header_match := re.match(_FRONT_MATTER_PATTERN, text, re.DOTALL | re.MULTILINE)):
        return {}, text
    header_text = header_match[1].replace("\xa0", " ")  # as pasted from a web page
    lines = [line.rstrip() for line in header_text.splitlines() if line.strip()]
    # One-line values need no YAML parser, which would add 20 ms to every start. They also
    # often contain colons or `[file] [line]`, which are invalid YAML.
    simple_pairs = [
        re.fullmatch(r"([\w-]+): +(\w[^#]*|(?<=hint: )[\[<].*)", line) for line in lines
    ]
    if all(simple_pairs):
        return {pair[1]: pair[2] for pair in simple_pairs if pair}, text[header_match.end() :]
    try:
        fields = yaml.load(header_text, yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        error_position = getattr(error, "problem_mark", None)
        line = (
            text.count("\n", 0, header_match.start(1))
            + 1
            + (error_position.line if error_position else 0)
        )
        raise TravisError(ErrorCode.INVALID_FILE, f"{path}, line {line}: not valid YAML.") from None
    if not isinstance(fields, dict):
        raise TravisError(
            ErrorCode.INVALID_FILE, f"{path}: the front matter must be `key: value` lines."
        )
    return fields, text[header_match.end() :]
