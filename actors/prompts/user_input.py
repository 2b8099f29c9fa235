"""Converts typed input to a user message: expands `@file` mentions and attaches images."""

import os
import re
from pathlib import Path

from travis.actors.tools.base import ToolError
from travis.actors.tools.read import ReadArguments, read_file
from travis.actors.types.messages import Image, UserMessage, extract_text, make_user_message
from travis.error_codes import ErrorCode
from travis.errors import TravisError

_MENTION_PATTERN = r"""(?<!\S)\\@|(?<!\S)@(?:"([^"\n]+)"|'([^'\n]+)'|(\S+))"""
_PUNCTUATION = ".,;:!?)]}'\"`"
_MAX_MENTIONED_FILES = 100


def compose_user_message(text: str, cwd: Path) -> UserMessage:
    return make_user_message(*expand_mentions(text, cwd))


def load_image_attachment(path: Path) -> Image:
    for block in read_file(path, ReadArguments(str(path))).content:
        if isinstance(block, Image):
            return block
    raise TravisError(ErrorCode.INVALID_FILE, f"{path} is not a PNG, JPEG, GIF or WebP image.")


def expand_mentions(text: str, cwd: Path) -> tuple[str, list[Image]]:
    """Return (`text` with mentioned files inlined, mentioned images).

    A mention that names no file, such as `@property`, is unchanged.
    """
    images: list[Image] = []
    inlined_paths: set[Path] = set()

    def expand_mention(mention_match: re.Match[str]) -> str:
        if not (mention := mention_match[1] or mention_match[2] or mention_match[3]):
            return "@"
        for name in (mention, mention.rstrip(_PUNCTUATION) if mention_match[3] else mention):
            if "\0" not in name and os.path.isfile(path := cwd / os.path.expanduser(name)):
                return inline_file(Path(os.path.abspath(path))) + mention[len(name) :]
        return mention_match[0]

    def inline_file(path: Path) -> str:
        if path in inlined_paths:
            return str(path)
        inlined_paths.add(path)
        if len(inlined_paths) > _MAX_MENTIONED_FILES:
            raise ToolError(f"A prompt can mention at most {_MAX_MENTIONED_FILES} files.")
        content = read_file(path, ReadArguments(str(path))).content
        images.extend(block for block in content if isinstance(block, Image))
        name = str(path).replace('"', "&quot;")
        return f'<file name="{name}">\n{extract_text(content)}\n</file>'

    return re.sub(_MENTION_PATTERN, expand_mention, text), images
