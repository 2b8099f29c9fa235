"""Copy configuration files that mix settings and credentials, leaving out the credentials."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from travis.files import write_atomically
from travis.paths import ensure_private_directory
from travis.supervisor.sandbox.path_templates import find_existing_paths, get_home_directory

_GIT_CONFIG_FILES = (
    "~/.gitconfig",
    "$XDG_CONFIG_HOME/git/config",
    "$GIT_CONFIG_GLOBAL",
    "/etc/gitconfig",
)
REGISTRY_SETTINGS_FILES = {
    "Node": (
        "~/.npmrc",
        "$NPM_CONFIG_USERCONFIG",
        "$NPM_CONFIG_GLOBALCONFIG",
        "$XDG_CONFIG_HOME/pnpm/rc",
        "$XDG_CONFIG_HOME/pnpm/auth.ini",
        "$XDG_CONFIG_HOME/pnpm/config.yaml",
        "~/.yarnrc",
        "~/.yarnrc.yml",
        "~/.bunfig.toml",
        "$XDG_CONFIG_HOME/.bunfig.toml",
    ),
    "Python": (
        "~/.pip/pip.conf",
        "$XDG_CONFIG_HOME/pip/pip.conf",
        "$PIP_CONFIG_FILE",
        "/etc/pip.conf",
        "$XDG_CONFIG_HOME/uv/uv.toml",
        "$UV_CONFIG_FILE",
    ),
    "Rust": ("$CARGO_HOME/config", "$CARGO_HOME/config.toml"),
    "Go": ("$XDG_CONFIG_HOME/go/env",),
}
_SETTINGS_FILES = (
    *[*templates for templates in REGISTRY_SETTINGS_FILES.values()],
    "$XDG_CONFIG_HOME/pdm/config.toml",
    "~/.condarc",
    "$GRADLE_USER_HOME/gradle.properties",
    "~/.bundle/config",
    "~/.gemrc",
    "~/.curlrc",
    "~/.wgetrc",
    "~/.hgrc",
    "~/.bashrc",
    "~/.bash_profile",
    "~/.profile",
    "$ZDOTDIR/.zshrc",
    "$ZDOTDIR/.zshenv",
    "$ZDOTDIR/.zprofile",
    "$XDG_CONFIG_HOME/fish/config.fish",
)
# These hold only credentials, but their program exits if it cannot read them.
_EMPTIED_FILES = ("$XDG_CONFIG_HOME/pypoetry/auth.toml",)
_XML_FILES = ("~/.m2/settings.xml", "~/.nuget/NuGet/NuGet.Config")
PROJECT_SETTINGS_FILES = (".npmrc", ".yarnrc", ".yarnrc.yml", "bunfig.toml", "uv.toml")

_URL_CREDENTIALS_PATTERN = re.compile(r"(?i)(https?://)[^/\s\"']+@")
_SECRET_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|(?:api|access|private|secret|signing)[_.-]?key"
    r"|_auth|authident|authorization|_pat|_key)"
)
_SECRET_LINE_PATTERN = re.compile(
    rf"""(?ix) ^\s* (?: export\s+ | set\s+(?:-\w+\s+)+ )? ["']?
    (?: [^\s="']*? {_SECRET_NAME} ["']? (?: \s*[=:] | \s+["'\w] )
      | (?: -u | --user | user | key ) \s*=?\s* ["']? (?: [^\s:]+:\S | -----BEGIN )
      | (?: -H | --header | header ) \b .* authorization
      | BUNDLE_\w+__\w+: \s* ["']? [^\s:/]+ : [^/] )"""
)
_INLINE_SECRET_PATTERN = re.compile(rf"(?i)([{{,]\s*\w*{_SECRET_NAME}\s*[=:]\s*)([\"']).*?\2")
_XML_SECRET_PATTERN = re.compile(
    r"(?is)<(password|passphrase|privateKey|httpHeaders|packageSourceCredentials|apikeys)>.*?</\1>"
)
_GIT_SECTION_PATTERN = re.compile(r'\s*\[\s*([\w.-]+)\s*(?:"((?:[^"\\]|\\.)*)")?\s*\]')
# Signing is dropped too, because its keys are hidden and every commit would fail.
_GIT_SECRET_KEY_PATTERN = re.compile(
    r"(?i)\s*[\w-]*(?:extraheader|cookiefile|sslkey|sslcert|askpass|pass|password|token|secret"
    r"|apikey|gpgsign)\s*(?:=|$)"
)
_GIT_SIGNING_KEY_PATTERN = re.compile(r'(?im)^\s*(?:\[user\]\s*)?signingkey\s*=\s*"?(~?/[^"\n;#]+)')
_GIT_INCLUDE_PATTERN = re.compile(r'(?im)^\s*(?:\[include[^\n]*\]\s*)?path\s*=\s*"?([^"\n;#]+)')


def sanitize_settings(text: str) -> str:
    """Return the line-based configuration `text` without its credentials."""
    retained_lines = []
    for line in text.splitlines(keepends=True):
        # `:` keeps a shell block valid when the assignment was its only command.
        if not _SECRET_LINE_PATTERN.match(line):
            retained_lines.append(_INLINE_SECRET_PATTERN.sub(r'\1""', line))
        elif re.match(r"\s+export\s", line):
            retained_lines.append(":\n")
    return _URL_CREDENTIALS_PATTERN.sub(r"\1", "".join(retained_lines))


def sanitize_xml(text: str) -> str:
    """Return the Maven or NuGet configuration `text` without its credentials."""
    return _URL_CREDENTIALS_PATTERN.sub(r"\1", _XML_SECRET_PATTERN.sub("", text))


def sanitize_git_config(text: str) -> str:
    """Return the git configuration `text` without credentials or URL rewrites to SSH.

    The sandbox has no SSH key, so with such a rewrite a public dependency could not be fetched.
    """
    retained_lines, is_section_dropped = [], False
    for line in re.findall(r"(?:[^\n\\]|\\.?)+\n?|\n", text, re.DOTALL):  # joins continued lines
        setting = line
        if section := _GIT_SECTION_PATTERN.match(line):
            name, url = section[1].lower().partition(".")[0], section[2] or ""
            is_ssh_url = re.match(r"(?:git\+)?ssh://|[^/:]+:(?!//)", url)
            is_section_dropped = name == "credential" or (name == "url" and bool(is_ssh_url))
            setting = line[section.end() :]
        if is_section_dropped:
            continue
        if not _GIT_SECRET_KEY_PATTERN.match(setting):
            retained_lines.append(line)
        elif section:
            retained_lines.append(section[0] + "\n")
    return _URL_CREDENTIALS_PATTERN.sub(r"\1", "".join(retained_lines))


def write_sanitized_copies(
    env: Mapping[str, str],
    checkouts: Iterable[str],
    git_config_paths: Iterable[str],
    output_directory: Path,
) -> list[tuple[str, str]]:
    """Write a copy of each configuration file that holds credentials to `output_directory`.

    Consider the user's files, those at the root of `checkouts`, and `git_config_paths`. Return
    pairs (copy, real path of the original).
    """
    project_files = [f"{root}/{name}" for root in checkouts for name in PROJECT_SETTINGS_FILES]
    git_files = find_existing_paths([*_GIT_CONFIG_FILES, *git_config_paths], env)
    git_files = list(_iter_git_includes(git_files, env))
    emptied_files = [*_EMPTIED_FILES, *_list_signing_keys(git_files)]
    sanitizers: dict[str, Callable[[str], str]] = {
        **dict.fromkeys(
            find_existing_paths([*_SETTINGS_FILES, *project_files], env), sanitize_settings
        ),
        **dict.fromkeys(find_existing_paths(emptied_files, env), lambda text: ""),
        **dict.fromkeys(find_existing_paths(_XML_FILES, env), sanitize_xml),
        **dict.fromkeys(git_files, sanitize_git_config),
    }
    copies = []
    for path, sanitize in sanitizers.items():
        text = read_settings_text(path)
        if (sanitized_text := sanitize(text)) != text:
            name = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
            copy_path = ensure_private_directory(output_directory) / name
            if not copy_path.exists() or read_settings_text(str(copy_path)) != sanitized_text:
                write_atomically(copy_path, sanitized_text.encode(errors="surrogateescape"))
            copies.append((str(copy_path), path))
    return copies


def _list_signing_keys(git_config_paths: Iterable[str]) -> list[str]:
    """Return the private SSH key files that `user.signingKey` names, which may be anywhere."""
    values = [*_GIT_SIGNING_KEY_PATTERN.findall(read_settings_text(p)) for p in git_config_paths]
    return [value.strip().removesuffix(".pub") for value in values]


def _iter_git_includes(paths: list[str], env: Mapping[str, str]) -> Iterator[str]:
    """Yield `paths` and every file that they include, whatever the include's condition."""
    pending_paths, visited_paths = list(paths), set()
    while pending_paths:
        if (path := os.path.realpath(pending_paths.pop())) in visited_paths:
            continue
        visited_paths.add(path)
        yield path
        for value in _GIT_INCLUDE_PATTERN.findall(read_settings_text(path)):
            if (include := value.strip()).startswith("~/"):
                include = get_home_directory(env) + include[1:]
            pending_paths.append(os.path.join(os.path.dirname(path), include))


def read_settings_text(path: str) -> str:
    """Return the content of `path`, or "" unless it is a readable regular file."""
    with suppress(OSError):
        if os.path.isfile(path):
            return Path(path).read_bytes().decode(errors="surrogateescape")
    return ""
