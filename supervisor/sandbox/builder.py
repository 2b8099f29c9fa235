"""Build the sandbox for the work that a model chooses: its commands and its file tools.

`guarded` shows the whole file system read-only, without credential stores and sockets. `strict`
shows only the workspace, the project and the toolchain.
"""

import glob
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from travis.errors import TravisError
from travis.git import get_git_common_directory, list_checkout_paths
from travis.paths import (
    PROJECT_CONFIG_DIRECTORY,
    ensure_private_directory,
    get_agent_directory,
    is_dotenv_path,
)
from travis.supervisor.sandbox import caches, sockets, toolchain
from travis.supervisor.sandbox.config_copies import write_sanitized_copies
from travis.supervisor.sandbox.credential_stores import CREDENTIAL_STORES
from travis.supervisor.sandbox.path_templates import (
    find_existing_paths,
    get_home_directory,
    resolve_existing_paths,
)
from travis.supervisor.sandbox.policy import SandboxPolicy, is_within
from travis.supervisor.sandbox.workspace import SandboxLevel, WorkspaceSandbox

_SHARED_STATE_DIRECTORIES = ("skills", "packages")
# Travis's own code, which holds the built-in skills and the orchestration helper.
_PACKAGE_DIRECTORY = str(Path(__file__).resolve().parents[2])
_TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp")
_REPLACED_DIRECTORIES = (*_TEMPORARY_DIRECTORIES, "/run")
_DEVICES = ("/dev/dri", "/dev/kfd", "/dev/dxg", "/dev/accel*", "/dev/nvidia*", "/dev/kvm")
_PATH_VARIABLE_PATTERN = re.compile(
    r"(?!KUBE|DOCKER)\w*(?:PATH|_HOME|_ROOT|_ENV|_PREFIX|CONFIG|CONFIG_FILE|CERT_FILE|CERT_DIR"
    r"|CERTS|CA_BUNDLE)"
)
_MAX_COPIED_BYTES = 2**26


def build_workspace_sandbox(
    workspace: Path,
    level: SandboxLevel,
    *,
    project: Path,
    private_directory: Path,
    env: Mapping[str, str],
    readable: Sequence[str] = (),
    writable: Sequence[str] = (),
    hidden: Sequence[str] = (),
    mirrored: Sequence[tuple[str, str]] = (),
    commands: Sequence[str] = (),
) -> WorkspaceSandbox:
    """Return the sandbox in which `workspace` is writable.

    `project` is the user's checkout. `private_directory` holds the sandbox's own /tmp and other
    private files. `readable` and `writable` open paths, also hidden ones, and are relative to
    `project`. `mirrored` holds read-only mounts (host path, path in the sandbox). The paths under
    /tmp that the text of `commands` names stay readable.
    """
    workspace, state_directory = workspace.resolve(), get_agent_directory().resolve()
    other_checkouts = [path for path in _list_checkouts(project) if path != str(workspace)]
    git_writable, git_read_only = _classify_git_paths(workspace, project)
    opened_readable = _resolve_configured_paths(readable, project)
    opened_writable = _resolve_configured_paths(writable, project)
    opened_paths = (*opened_readable, *opened_writable)
    writable_paths = [*resolve_existing_paths([str(workspace), *git_writable]), *opened_writable]
    readable_paths = [*opened_readable, *git_read_only]
    readable_paths += [str(state_directory / name) for name in _SHARED_STATE_DIRECTORIES]
    if workspace == project:
        readable_paths += [
            str(workspace / name) for name in (PROJECT_CONFIG_DIRECTORY, ".mcp.json")
        ]
    credential_stores = _find_credential_stores(env, workspace)
    hidden_paths = [
        *resolve_existing_paths([str(state_directory), *hidden]),
        *_find_dotenv_files([*other_checkouts, *map(str, project.parents)]),
        *credential_stores,
    ]
    # The workspace's own environments are not the user's, and stay writable.
    path_entries = env.get("PATH", "").split(os.pathsep)
    external_entries = (entry for entry in path_entries if not is_within(entry, str(workspace)))
    external_env = (
        env if workspace == project else {**env, "PATH": os.pathsep.join(external_entries)}
    )
    private_mounts = {"/tmp": "tmp", "/var/tmp": "var-tmp"}
    if level == "guarded":
        user_checkouts = [p for p in other_checkouts if not is_within(p, str(state_directory))]
        readable_paths += ["/", *user_checkouts, *_find_active_environments(external_env)]
        readable_paths += sockets.VISIBLE_RUNTIME_PATHS
        writable_paths += [
            path for path in caches.prepare_shared_caches(env) if path not in readable_paths
        ]
        readable_paths += [
            path
            for path in _find_needed_paths(env, commands, hidden_paths, private_directory / "tmp")
            if not any(is_within(path, writable_path) for writable_path in writable_paths)
        ]
        hidden_paths.append("/run")
        private_paths = caches.prepare_private_caches(env)
        private_paths += find_existing_paths(["$XDG_RUNTIME_DIR"], env)
        for path in private_paths:
            private_mounts.setdefault(path, "state" + path.replace("/", "-"))
    else:
        home = get_home_directory(env)
        # The user's checkout may hold the project's installed dependencies.
        readable_paths += [str(project), f"{home}/.gitconfig", _PACKAGE_DIRECTORY]
        readable_paths += toolchain.find_toolchain_paths(external_env, [sys.executable])
        readable_paths += find_existing_paths([toolchain.UV_PYTHON_DIRECTORY], env)
        hidden_paths += [path for path in other_checkouts if path != str(project)]
        # If HOME is a symlink, the link itself does not exist in this sandbox.
        private_mounts |= dict.fromkeys((os.path.realpath(home), home), "home")
    # A tool that is installed inside a hidden directory, as ~/.claude/local/claude is, still runs.
    readable_paths += [
        entry
        for entry in resolve_existing_paths(env.get("PATH", "").split(os.pathsep))
        if any(entry != path and is_within(entry, path) for path in credential_stores)
    ]
    copies = write_sanitized_copies(
        env, other_checkouts, _list_git_config_files(project), private_directory / "config"
    )
    policy = SandboxPolicy(
        readable_paths=tuple(path for path in readable_paths if path not in writable_paths),
        writable_mounts=(
            *(
                (str(ensure_private_directory(private_directory / name)), path)
                for path, name in private_mounts.items()
                if path not in opened_paths
            ),
            *((path, path) for path in writable_paths),
        ),
        read_only_mounts=tuple(mirrored),
        hidden_paths=tuple(path for path in hidden_paths if path not in opened_paths),
        replaced_files=tuple(copy for copy in copies if copy[1] not in opened_paths),
        devices=tuple(_find_devices() if level == "guarded" else ()),
        variables=tuple(_build_variables(env, workspace).items()),
        network=True,
        isolated=level == "strict",
    )
    allowed_socket_paths = (str(workspace), *sockets.VISIBLE_RUNTIME_PATHS, *opened_paths)
    return WorkspaceSandbox(level, policy, allowed_socket_paths)


def _build_variables(env: Mapping[str, str], workspace: Path) -> dict[str, str]:
    """Return the variables that tools need in order to work as they do outside the sandbox."""
    variables = caches.build_cache_variables(env, workspace)
    if "TMPDIR" in env:
        variables["TMPDIR"] = "/tmp"
    if os.geteuid() == 0:  # the user namespace maps no other owner, so `chown` would fail
        variables["TAR_OPTIONS"] = f"--no-same-owner {env.get('TAR_OPTIONS', '')}".strip()
    return variables


def _resolve_configured_paths(paths: Iterable[str], project: Path) -> list[str]:
    return [os.path.realpath(project / os.path.expanduser(path)) for path in paths]


def _find_credential_stores(env: Mapping[str, str], workspace: Path) -> list[str]:
    """Return the real paths of the credential stores, but none that holds the home directory."""
    home = os.path.realpath(get_home_directory(env))
    # `env` may have lost a variable that names a store, because its name marks it as a secret.
    paths = find_existing_paths(
        [*templates for templates in CREDENTIAL_STORES.values()], {**os.environ, **env}
    )
    return [
        path
        for path in paths
        if not (is_within(home, path) or is_within(path, "/dev") or path == str(workspace))
    ]


def _find_dotenv_files(directories: Iterable[str]) -> list[str]:
    paths = [*glob.glob(f"{glob.escape(directory)}/.env*") for directory in directories]
    return resolve_existing_paths(
        path for path in paths if is_dotenv_path(path) and os.path.isfile(path)
    )


def _find_devices() -> list[str]:
    return [path for pattern in _DEVICES for path in glob.glob(pattern)]


def _find_needed_paths(
    env: Mapping[str, str], commands: Sequence[str], hidden_paths: Sequence[str], private_tmp: Path
) -> list[str]:
    """Return the paths under /tmp, /var/tmp and /run that must stay readable.

    A file directly in /tmp that `commands` name is copied to `private_tmp` instead, because the
    command may overwrite it.
    """
    paths = [get_home_directory(env), _PACKAGE_DIRECTORY, sys.prefix, sys.base_prefix]
    for name, value in env.items():
        if _PATH_VARIABLE_PATTERN.fullmatch(name):
            paths += [entry for entry in value.split(os.pathsep) if entry.startswith("/")]
    named_paths = [
        os.path.normpath(quoted or bare)
        for command in commands
        for quoted, bare in re.findall(
            r"""["'](/[^"'\n]+)["']|(?<![\w.~$)}])(/[^\s"';&|<>():,]+)""", command
        )
    ]
    programs = [path for path in named_paths if os.path.isfile(path) and _is_replaced(path)]
    for path in filter(_is_replaced, named_paths):
        if os.path.isdir(path):
            paths.append(path)
        elif path not in programs or os.path.realpath(path) in hidden_paths:
            continue
        elif os.path.dirname(path) == "/tmp" and os.path.getsize(path) <= _MAX_COPIED_BYTES:
            _copy_if_absent(path, ensure_private_directory(private_tmp) / os.path.basename(path))
            programs = [program for program in programs if program != path]
        else:
            paths.append(os.path.dirname(path))
    replaced_entries = filter(_is_replaced, env.get("PATH", "").split(os.pathsep))
    toolchain_env = {"HOME": paths[0], "PATH": os.pathsep.join(replaced_entries)}
    paths += toolchain.find_toolchain_paths(toolchain_env, programs)
    paths += filter(sockets.is_allowed_socket, sockets.list_listening_sockets())
    return [
        path
        for path in {*map(os.path.normpath, paths), *map(os.path.realpath, paths)}
        if _is_replaced(path)
        and os.path.realpath(path) != env.get("XDG_RUNTIME_DIR")
        and not any(is_within(os.path.realpath(path), hidden) for hidden in hidden_paths)
    ]


def _is_replaced(path: str) -> bool:
    """Return whether `path` is inside a directory that `guarded` replaces with an empty one."""
    return any(path.startswith(f"{directory}/") for directory in _REPLACED_DIRECTORIES)


def _copy_if_absent(source: str, target: Path) -> None:
    # Exclusive creation does not follow a symlink that a sandboxed command left at `target`.
    with suppress(OSError), open(source, "rb") as reader, target.open("xb") as writer:
        shutil.copyfileobj(reader, writer)
        os.fchmod(writer.fileno(), os.fstat(reader.fileno()).st_mode & 0o777)


def _find_active_environments(env: Mapping[str, str]) -> list[str]:
    """Return the virtual environments on PATH, which stay read-only even inside a cache."""
    prefixes = (Path(entry).parent for entry in env.get("PATH", "").split(os.pathsep))
    return resolve_existing_paths(
        str(prefix)
        for prefix in prefixes
        if prefix.is_absolute()
        and any((prefix / name).exists() for name in ("pyvenv.cfg", "conda-meta"))
    )


def _list_git_config_files(project: Path) -> list[str]:
    """Return the configuration files of the repository at `project` and of its submodules."""
    with suppress(TravisError):
        git_directory = get_git_common_directory(project)
        patterns = ("config", "config.worktree", "modules/*/config", "modules/*/*/config")
        return [str(path) for pattern in patterns for path in git_directory.glob(pattern)]
    return []


def _list_checkouts(project: Path) -> list[str]:
    with suppress(TravisError):
        return resolve_existing_paths([str(project), *list_checkout_paths(project)])
    return [str(project)]


def _classify_git_paths(workspace: Path, project: Path) -> tuple[list[str], list[str]]:
    """Return the writable and the read-only paths of the user's repository.

    It is writable only for an agent in the user's own checkout, and then without the settings and
    hooks, which git later runs outside the sandbox.
    """
    try:
        git_directory = get_git_common_directory(project)
    except TravisError:
        return [], []
    if workspace != project:
        return [], [str(git_directory)]
    protected_paths = [git_directory / name for name in ("config", "config.worktree", "hooks")]
    for name in ("commondir", "gitdir", "config.worktree"):
        protected_paths += git_directory.glob(f"worktrees/*/{name}")
    if git_directory.is_relative_to(workspace):
        return [], list(map(str, protected_paths))
    return [str(git_directory)], list(map(str, [*protected_paths, workspace / ".git"]))
