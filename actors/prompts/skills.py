"""Discovery and parsing of skill files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from travis.actors.prompts.front_matter import read_front_matter
from travis.actors.prompts.search_paths import iter_markdown_files
from travis.error_codes import ErrorCode
from travis.errors import TravisError


class Skill(msgspec.Struct, frozen=True, rename="camel"):
    name: str
    description: str
    path: Path
    hidden: bool = False  # from the model; the user can still call it
    allowed_tools: Sequence[str] = ()

    def render_prompt(self, request: str) -> str:
        body = read_front_matter(self.path)[1].strip()
        base_path_note = f"Its relative paths start at {self.path.parent}."
        return (
            f'<skill name="{self.name}">\n{base_path_note}\n\n{body}\n</skill>\n\n{request}'.strip()
        )


def iter_skill_files(directory: Path) -> Iterator[Path]:
    """Yield the skill files. Other files in a SKILL.md's directory are its references."""
    files = list(iter_markdown_files(directory))
    skill_directories = {path.parent for path in files if path.name.upper() == "SKILL.MD"}
    for path in files:
        name = path.name.upper()
        if name == "SKILL.MD" or (
            name != "README.MD" and skill_directories.isdisjoint(path.parents)
        ):
            yield path


def load_skill(path: Path) -> Skill:
    fields = read_front_matter(path)[0]
    default_name = path.parent.name if path.name.upper() == "SKILL.MD" else path.stem
    name, description = (
        str(fields.get("name") or default_name),
        str(fields.get("description") or ""),
    )
    if len(name) > 64 or not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        rule = "at most 64 lowercase letters, digits and single hyphens"
        raise TravisError(ErrorCode.INVALID_FILE, f"{path}: the name {name[:80]!r} must be {rule}.")
    if not 0 < len(description := " ".join(description.split())) <= 1024:
        requirement = "a `description` of up to 1,024 characters in its front matter"
        raise TravisError(ErrorCode.INVALID_FILE, f"{path}: a skill needs {requirement}.")
    tools = fields.get("allowed-tools") or []
    return Skill(
        name,
        description,
        path,
        str(fields.get("disable-model-invocation")).lower() in ("true", "yes", "on"),
        tools.replace(",", " ").split() if isinstance(tools, str) else list(map(str, tools)),
    )
