"""The sandbox for `--sandbox`, where the agent works in the user's checkout."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from travis.actors.providers.auth.environment import strip_credentials
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.gitignore_walk import find_checkout_root
from travis.paths import PROJECT_CONFIG_DIRECTORY, get_agent_directory
from travis.settings import Project, load_project
from travis.supervisor.sandbox.builder import build_workspace_sandbox
from travis.supervisor.sandbox.workspace import WorkspaceSandbox, require_sandbox
from travis.unconfirmed_files import record_sandbox_session
lazy from travis.actors.extensions.discovery import ENTRY_FILE_NAMES, find_extension_files
lazy from travis.actors.prompts.search_paths import get_search_paths


class _OpenedPaths(msgspec.Struct, frozen=True):
    """The `orchestration` settings that apply to the agent's own sandbox too."""

    readable: list[str] = []
    writable: list[str] = []


def build_agent_sandbox(
    project: Project, extensions: Sequence[Path], dotenv: str | None
) -> WorkspaceSandbox:
    """Return the `strict` sandbox for an agent in `project`, and record the session."""
    require_sandbox()
    root = find_checkout_root(project.directory) or project.directory
    if Path.home().resolve().is_relative_to(root):
        raise TravisError(
            ErrorCode.USAGE, f"Cannot sandbox {root}: it contains your home directory."
        )
    private_directory = (
        get_agent_directory() / "sandboxes" / hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
    )
    # A worker takes its extensions from the top of the checkout.
    trusted_paths = [
        *_list_trusted_paths(candidate_project, extensions)
        for candidate_project in (project, load_project(root, project.trust_override))
    ]
    opened_paths = project.get("orchestration", _OpenedPaths, _OpenedPaths())
    protected_paths = _select_read_only_mounts(root, trusted_paths)
    hidden_paths = [dotenv or "", *find_dotenvs_with_credentials(project.directory)]
    record_sandbox_session(root, [*protected_paths, *filter(None, hidden_paths)])
    return build_workspace_sandbox(
        root,
        "strict",
        project=root,
        private_directory=private_directory,
        env=os.environ,
        readable=[*protected_paths, *opened_paths.readable],
        writable=opened_paths.writable,
        hidden=hidden_paths,
    )


def find_dotenvs_with_credentials(directory: Path) -> list[str]:
    """Return the `.env` files in `directory` and its ancestors that name a provider's key."""
    dotenv_paths = []
    for path in (ancestor / ".env" for ancestor in (directory, *directory.parents)):
        with suppress(OSError), path.open(errors="replace") as file:
            names = dict.fromkeys(re.findall(r"\w+", file.read(2**20)), "")
            if strip_credentials(names) != names:
                dotenv_paths.append(str(path))
    return dotenv_paths


def _list_trusted_paths(project: Project, extensions: Sequence[Path]) -> list[Path]:
    """Return the paths that determine which code runs outside the sandbox."""
    config_directory = project.directory / PROJECT_CONFIG_DIRECTORY
    with suppress(OSError):  # a sandboxed command could not create it either
        config_directory.mkdir(exist_ok=True)
    files = find_extension_files(project, extensions)
    mcp_config_paths = [project.directory / ".mcp.json", config_directory / "mcp.json"]
    return [
        *filter(
            Path.exists,
            [
                config_directory,
                project.project_settings.path,
                project.user_settings.path,
                *mcp_config_paths,
            ],
        ),
        *get_search_paths(project, "extensions"),
        *extensions,
        *files,
        *(file.parent for file in files if file.name in ENTRY_FILE_NAMES),
    ]


def _select_read_only_mounts(root: Path, paths: Sequence[Path]) -> list[str]:
    """Return the mount points that make `paths` read-only. Reject a symlink or a missing path."""
    targets = {path.resolve() for path in paths}
    mount_paths = {path for path in targets if path.exists() and root in path.parents}
    links = {*_iter_symlinks(path) for path in paths if path.exists()}
    for path in sorted(targets | links):
        if path.is_relative_to(root) and mount_paths.isdisjoint((path, *path.parents)):
            path_kind = "a link" if path in links else "the workspace" if path == root else "absent"
            message = (
                f"The sandbox cannot guard {path}, which is {path_kind}, and Travis trusts it."
            )
            raise TravisError(
                ErrorCode.USAGE, f"{message} Use a real file or directory in the workspace."
            )
    return [str(path) for path in mount_paths if mount_paths.isdisjoint(path.parents)]


def _iter_symlinks(path: Path) -> Iterator[Path]:
    for link in filter(Path.is_symlink, (path, *path.parents)):
        yield link.parent.resolve() / link.name
        yield from _iter_symlinks(link.parent / link.readlink())
