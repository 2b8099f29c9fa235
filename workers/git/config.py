"""Derive the git configuration of a worker and its checks from the user's."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from travis.git import SAFE_GIT_CONFIG, RepositoryLike, run_git, split_nul_paths

# Pushes are rewritten to this transport, whose name appears in git's error message.
_BLOCKED_PROTOCOL = "workers-cannot-push"
_BLOCKED_URL_SECTION = f"url.{_BLOCKED_PROTOCOL}://"
_NETWORK_URL_PREFIXES = ("https://", "http://", "ssh://", "git+ssh://", "git://", "git@")
_URL_CREDENTIALS = re.compile(r"(?<=^http://)[^/]*@|(?<=^https://)[^/]*@")
# Local settings that affect the content of commits or fetching. No other is copied.
_COPIED_KEY = re.compile(
    r"core\.(autocrlf|eol|safecrlf|filemode|ignorecase|symlinks|precomposeunicode|whitespace"
    r"|excludesfile|attributesfile|sparsecheckout|sparsecheckoutcone)|index\.sparse"
    r"|(user|filter|diff|merge|i18n|sparse)\..*"
    r"|remote\..*\.(url|fetch|promisor|partialclonefilter)"
)
_PRIVATE_REPOSITORY_SETTINGS = (
    ("commit.gpgsign", "false"),  # the signing key is not available to a worker
    ("tag.gpgsign", "false"),
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
    ("core.fsmonitor", "false"),
    (f"{_BLOCKED_URL_SECTION}.pushInsteadOf", ""),  # matches every URL
)


_OWN_SETTINGS = frozenset(map(str.lower, SAFE_GIT_CONFIG))  # `run_git` adds these to each command


class ConfigEntry(NamedTuple):
    scope: str
    key: str
    value: str


def read_config_entries(repository: RepositoryLike) -> list[ConfigEntry]:
    """Return the settings of `repository`, by ascending precedence."""
    fields = split_nul_paths(run_git(repository, "config", "--list", "--show-scope", "-z"))
    entries = []
    for scope, setting in zip(fields[::2], fields[1::2], strict=True):
        key, separator, value = setting.partition("\n")
        if scope != "command" or f"{key}={value}" not in _OWN_SETTINGS:
            entries.append(ConfigEntry(scope, key, value if separator else "true"))
    return entries


def read_config(repository: RepositoryLike) -> dict[str, str]:
    """Return the value in effect for each setting of `repository`, by lowercase name."""
    return {entry.key: entry.value for entry in read_config_entries(repository)}


def is_partial_clone(entries: Iterable[ConfigEntry]) -> bool:
    return any(re.fullmatch(r"remote\..*\.promisor", entry.key) for entry in entries)


def format_private_config(user_entries: Sequence[ConfigEntry]) -> bytes:
    """Return the configuration file text for a worker's private copy of the user's repository."""
    blocked_prefixes = tuple(map(_cut_before_password, _list_push_urls(user_entries)))
    settings = []
    for scope, key, value in user_entries:
        if scope in ("local", "worktree") and _COPIED_KEY.fullmatch(key):
            if key.startswith("remote.") and key.endswith(".url"):
                settings.append((f"{key.removesuffix('url')}pushurl", f"{_BLOCKED_PROTOCOL}://"))
                url = _URL_CREDENTIALS.sub("", value)
                if url.startswith(blocked_prefixes):
                    # `block_pushes` would rewrite it for fetches too. Git applies the longest
                    # matching rule, and of equal ones the first, which is this one.
                    settings.append((f"url.{url}.insteadOf", url))
            settings.append((key, _URL_CREDENTIALS.sub("", value)))
    return format_settings([*settings, *_PRIVATE_REPOSITORY_SETTINGS])


def format_settings(settings: Iterable[tuple[str, str]]) -> bytes:
    """Return the pairs (key, value) of `settings` as text to append to a configuration file."""
    return os.fsencode("".join(_format_setting(key, value) for key, value in settings))


def _format_setting(key: str, value: str) -> str:
    section, _, remainder = key.partition(".")
    subsection, _, name = remainder.rpartition(".")
    header = f"{section} {_quote_config_text(subsection)}" if subsection else section
    return f"[{header}]\n\t{name} = {_quote_config_text(value)}\n"


def _quote_config_text(text: str) -> str:
    escaped_text = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped_text}"'


def block_pushes(env: Mapping[str, str], root: Path) -> dict[str, str]:
    """Return `env` with settings that make `git push` fail from any repository.

    They cover the network, the repository `root` and its remotes. A project's tests can still
    push between temporary repositories.
    """
    entries = [entry for entry in read_config_entries(root) if entry.key.startswith("remote.")]
    fetch_urls = [entry.value for entry in entries if entry.key.endswith(".url")]
    push_urls = _list_push_urls(entries)
    # Git applies the longest matching prefix, so whole URLs outrank the user's own rewrite rules.
    remote_prefixes = _list_url_prefixes(root, [str(root), *fetch_urls, *push_urls])
    prefixes = [*_NETWORK_URL_PREFIXES, *remote_prefixes]
    settings = [
        (f"protocol.{_BLOCKED_PROTOCOL}.allow", "never"),
        ("credential.helper", ""),
        *((f"{_BLOCKED_URL_SECTION}.pushInsteadOf", prefix) for prefix in prefixes),
        # `pushInsteadOf` does not apply to a remote that has a `pushurl`.
        *((f"{_BLOCKED_URL_SECTION}.insteadOf", _cut_before_password(url)) for url in push_urls),
    ]
    return {**_add_settings(env, settings), "GIT_TERMINAL_PROMPT": "0"}


def disable_filters(env: Mapping[str, str], repository: RepositoryLike) -> dict[str, str]:
    """Return `env` with settings that disable each filter of `repository` except Git LFS.

    A filter such as `python -m nbstripout` runs code from the checkout, which a worker can write.
    """
    sections = {key.rpartition(".")[0] for key in read_config(repository)}
    return _add_settings(
        env,
        [
            (f"{section}.{name}", "")  # for `required`, this means false
            for section in sections
            if section.startswith("filter.") and section != "filter.lfs"
            for name in ("clean", "smudge", "process", "required")
        ],
    )


def _add_settings(env: Mapping[str, str], settings: Iterable[tuple[str, str]]) -> dict[str, str]:
    # Not GIT_CONFIG_COUNT: git fails if an agent withholds GIT_CONFIG_KEY_0 for its name.
    parameters = [f"{_quote_parameter(key)}={_quote_parameter(value)}" for key, value in settings]
    if inherited_parameters := env.get("GIT_CONFIG_PARAMETERS"):
        parameters.insert(0, inherited_parameters)
    return {**env, "GIT_CONFIG_PARAMETERS": " ".join(parameters)}


def _list_push_urls(entries: Iterable[ConfigEntry]) -> list[str]:
    return [
        value for _, key, value in entries if re.fullmatch(r"remote\..*\.pushurl", key) and value
    ]


def _list_url_prefixes(root: Path, urls: Iterable[str]) -> list[str]:
    """Return prefixes that match `urls`, without credentials, and the other forms of local ones."""
    prefixes = []
    for url in filter(None, urls):
        prefixes.append(_cut_before_password(url))
        path = url.removeprefix("file://")
        if ":" not in path.partition("/")[0]:
            real_path = os.path.realpath(root / path)
            prefixes += [real_path, f"file://{real_path}"]
    return list(dict.fromkeys(prefixes))


def _cut_before_password(url: str) -> str:
    """Return a prefix of `url` that is safe to put in the worker's environment."""
    return re.sub(r"^(https?://)([^/]{1,4})[^/]*@.*", r"\1\2", url)


def _quote_parameter(text: str) -> str:
    return "'" + text.replace("'", r"'\''") + "'"
