"""A machine's copy of the user's repository. Workers and the gate use it as the user's checkout."""

from pathlib import Path

import msgspec

from travis.files import acquire_file_lock, write_atomically
from travis.git import Repository, get_git_common_directory, run_git
from travis.mailbox.records import LaunchConfig
from travis.mailbox.signing import load_installation_signer
from travis.mailbox.store import Store
from travis.paths import PROJECT_CONFIG_DIRECTORY, ensure_private_directory
from travis.settings import load_project
from travis.workers.cluster import bundles
from travis.workers.cluster.messages import MirrorSpec
from travis.workers.git import commits, hooks
from travis.workers.git.config import read_config
from travis.workers.paths import ensure_parent_directory, hash_text
from travis.workers.transport.machine import get_upload_path

_RECEIVED_REF_PREFIX = f"{commits.PRIVATE_REF_PREFIX}received/"
_TASK_BRANCH_PREFIX = "refs/heads/travis234/"
_MAX_SHARED_COMMITS = 500
_LOCK_TIMEOUT_SECONDS = 3600
_USER_REF_PREFIXES = ("refs/heads", "refs/tags", "refs/remotes")
_SETTINGS_PATH = f"{PROJECT_CONFIG_DIRECTORY}/settings.json"
_HOOKS_PATH = ".git/hooks"


def build_mirror_spec(store: Store, run_id: str, launch: LaunchConfig) -> MirrorSpec:
    """Describe the user's repository. This runs on the coordinator."""
    root, base = Path(launch.repository), str(launch.base)
    project = load_project(root, launch.approve)
    owner = f"{load_installation_signer(store.directory).public_key} {root}"
    shallow_path = get_git_common_directory(root) / "shallow"
    refs = commits.list_refs(root, f"--merged={base}", *_USER_REF_PREFIXES)
    identity = commits.get_identity_variables(root)
    hooks_path, untracked_files = _read_hooks(root, base)
    if (exclude_path := get_git_common_directory(root) / "info/exclude").is_file():
        untracked_files[".git/info/exclude"] = exclude_path.read_bytes()
    if project.trusted:
        untracked_files[_SETTINGS_PATH] = msgspec.json.encode(project.project_settings.values)
    return MirrorSpec(
        name=f"{hash_text(owner)[:16]}/{root.name}",  # some builds read the directory's name
        run_id=run_id,
        base=base,
        object_format=run_git(root, "rev-parse", "--show-object-format"),
        shallow_commits=shallow_path.read_bytes() if shallow_path.exists() else None,
        refs={name: id for name, id in refs.items() if not name.startswith(_TASK_BRANCH_PREFIX)},
        git_settings={
            "user.name": identity["GIT_AUTHOR_NAME"],
            "user.email": identity["GIT_AUTHOR_EMAIL"],
            "core.hooksPath": hooks_path,
            "gc.auto": "0",  # other repositories read its objects
        },
        is_project_trusted=project.trusted,
        untracked_files=untracked_files,
    )


def _read_hooks(root: Path, base: str) -> tuple[str, dict[str, bytes]]:
    """Return (the hooks directory for a mirror, the hooks' files that `base` does not have)."""
    directory = hooks.get_hooks_directory(root, read_config(root))
    user_hooks = hooks.find_hooks(root, directory, base, root)
    if directory.is_relative_to(root) and not directory.is_relative_to(root / ".git"):
        launchers = (root / user_hooks.launcher_path).iterdir() if user_hooks.launcher_path else ()
        files = {str(p.relative_to(root)): p.read_bytes() for p in launchers if p.is_file()}
        return str(directory.relative_to(root)), files
    programs = {name: path for name, path in user_hooks.programs.items() if path.is_file()}
    return _HOOKS_PATH, {
        f"{_HOOKS_PATH}/{name}": path.read_bytes() for name, path in programs.items()
    }


def get_mirror_path(name: str) -> Path:
    # Not in the agent directory, which the sandbox hides.
    return Path.home().resolve() / ".travis234" / "mirrors" / name


def get_run_ref(run_id: str) -> str:
    """Return the ref that marks a mirror as configured for the run."""
    return _RECEIVED_REF_PREFIX + run_id


def find_missing_revisions(name: str, revisions: list[str]) -> list[str]:
    root = get_mirror_path(name)
    has_mirror = (root / ".git" / "HEAD").exists()
    return bundles.find_missing_objects(root, revisions) if has_mirror else revisions


def negotiate_transfer(name: str, revisions: list[str]) -> tuple[list[str], list[str]]:
    """Return (those of `revisions` that the mirror lacks, commits whose history it has)."""
    root, missing_revisions = get_mirror_path(name), find_missing_revisions(name, revisions)
    if not (missing_revisions and (root / ".git" / "HEAD").exists()):
        return missing_revisions, []
    options = ("--sort=-committerdate", f"--count={_MAX_SHARED_COMMITS}")
    return missing_revisions, [*commits.list_refs(root, *options, _RECEIVED_REF_PREFIX).values()]


def install_bundle(
    name: str, upload_id: str | None, commit_ids: list[str], encoded_spec: bytes | None
) -> None:
    """Add an uploaded bundle to a mirror. With `encoded_spec`, also configure it for a run."""
    root = get_mirror_path(name)
    spec = msgspec.msgpack.decode(encoded_spec, type=MirrorSpec) if encoded_spec else None
    with acquire_file_lock(ensure_private_directory(root.parent) / ".lock", _LOCK_TIMEOUT_SECONDS):
        if spec:
            _initialize_repository(root, spec)
        if upload_id and get_upload_path(upload_id).exists():  # else this call is a repeat
            try:
                run_git(root, "bundle", "unbundle", str(get_upload_path(upload_id)))
            finally:
                get_upload_path(upload_id).unlink(missing_ok=True)
        bundles.update_refs(root, {_RECEIVED_REF_PREFIX + id: id for id in commit_ids})
        if spec:
            _check_out_project(root, spec)


def _initialize_repository(root: Path, spec: MirrorSpec) -> None:
    root.mkdir(exist_ok=True)
    init_options = ("--quiet", "--template=", f"--object-format={spec.object_format}")
    run_git(Repository(root, None, None), "init", *init_options)
    for key, value in spec.git_settings.items():
        run_git(root, "config", key, value)
    if spec.shallow_commits:
        write_atomically(root / ".git" / "shallow", spec.shallow_commits)


def _check_out_project(root: Path, spec: MirrorSpec) -> None:
    # Left by a git command that was killed with its Dask worker.
    (root / ".git" / "index.lock").unlink(missing_ok=True)
    run_git(root, "checkout", "--quiet", "--force", "--detach", spec.base)
    _replace_user_refs(root, spec.refs)
    for path in (root / _HOOKS_PATH).glob("*"):
        if str(path.relative_to(root)) not in spec.untracked_files:
            path.unlink()
    for name, content in spec.untracked_files.items():
        if (root / name).parent.resolve().is_relative_to(root):  # a link could lead out of it
            write_atomically(ensure_parent_directory(root / name), content, 0o700)
    bundles.update_refs(root, {get_run_ref(spec.run_id): spec.base})


def _replace_user_refs(root: Path, new_refs: dict[str, str]) -> None:
    """Delete first, because an earlier run's `a` and this run's `a/b` cannot both exist."""
    old_refs = commits.list_refs(root, *_USER_REF_PREFIXES)
    bundles.delete_refs(
        root,
        [name for name in old_refs.keys() - new_refs if not name.startswith(_TASK_BRANCH_PREFIX)],
    )
    bundles.update_refs(root, dict(new_refs.items() - old_refs.items()))
