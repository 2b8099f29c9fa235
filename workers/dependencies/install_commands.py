"""Run a package manager in a sandbox whose download cache is not the one that workers write."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import trio
from msgspec.structs import replace

from travis.actors.providers.auth.environment import strip_credentials
from travis.git import GIT_LOCATION_VARIABLES
from travis.paths import ensure_private_directory
from travis.supervisor.sandbox import bubblewrap
from travis.supervisor.sandbox.builder import build_workspace_sandbox
from travis.supervisor.sandbox.caches import list_configured_caches, prepare_shared_caches
from travis.supervisor.sandbox.config_copies import sanitize_settings
from travis.supervisor.sandbox.path_templates import expand_template
from travis.supervisor.sandbox.policy import list_outermost_paths
from travis.supervisor.sandbox.toolchain import UV_PYTHON_DIRECTORY
from travis.supervisor.sandbox.workspace import WorkspaceSandbox
from travis.traaviis.dependencies.managers import UV, YARN_CLASSIC
from travis.traaviis.dependencies.source_tree import DetectedProject
from travis.workers.dependencies.cache import get_cache_directory
from travis.workers.dependencies.config import InstallConfig
from travis.workers.dependencies.registry_access import RegistryAccess
from travis.workers.git.checkout_setup import run_setup_command
from travis.workers.git.config import block_pushes

# These would install into the user's own environment, or leave out the test dependencies.
_REMOVED_VARIABLES = GIT_LOCATION_VARIABLES | {
    *("VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "UV_PROJECT_ENVIRONMENT", "PYTHONPATH"),
    *("UV_SYSTEM_PYTHON", "UV_NO_DEV", "PIP_USER", "PIP_TARGET", "PIP_PREFIX", "NODE_ENV"),
}
# CI=true answers the managers' questions. Git hooks and keyrings are of no use in the cache.
_INSTALL_VARIABLES = {
    "CI": "true",
    "HUSKY": "0",
    "NO_COLOR": "1",
    "POETRY_KEYRING_ENABLED": "false",
}


class InstallRunner(NamedTuple):
    """Runs the commands of one install of `project` in `checkout_directory`."""

    config: InstallConfig
    project: DetectedProject
    access: RegistryAccess
    checkout_directory: Path
    private_directory: Path
    variables: Mapping[str, str]

    async def run_command(self, command: str, *, is_trusted: bool) -> None:
        """Run `command` in the project's directory, or raise `SetupError`.

        Only with `is_trusted` does it get credentials, and do its writes to the cache last.
        """
        env, sandbox = await trio.to_thread.run_sync(self._prepare_command, is_trusted)
        command = self.project.format_command(command)
        try:
            await run_setup_command(
                command,
                f"`{command}`",
                self.checkout_directory,
                env,
                sandbox,
                self.config.settings.check_seconds,
                [name for name in self.config.withheld_names if name not in self.access.variables],
            )
        finally:
            for path in self.access.untracked_settings:
                if (target_path := self._get_settings_path(path)) is not None:
                    target_path.unlink(missing_ok=True)

    def _get_settings_path(self, relative_path: str) -> Path | None:
        path = self.checkout_directory / relative_path
        return (
            path if path.resolve() == path and path.parent.is_dir() and not path.is_dir() else None
        )

    def _prepare_command(self, is_trusted: bool) -> tuple[dict[str, str], WorkspaceSandbox | None]:
        config = self.config
        env = {
            k: v for k, v in strip_credentials(config.env).items() if k not in _REMOVED_VARIABLES
        }
        env = block_pushes(env, Path(config.repository)) | _INSTALL_VARIABLES
        env |= {**self.project.manager.variables, **self.variables}
        env |= self.access.variables if is_trusted else {}
        for path, text in self.access.untracked_settings.items():
            if (target_path := self._get_settings_path(path)) is not None:
                target_path.write_bytes(
                    os.fsencode(text if is_trusted else sanitize_settings(text))
                )
        if config.sandbox_level is None:
            return env, None
        if self.project.manager is YARN_CLASSIC:  # its default for root is under /usr/local
            env.setdefault("YARN_CACHE_FOLDER", expand_template("$XDG_CACHE_HOME/yarn", env)[0])
        writable_paths = list(config.settings.writable)
        if is_trusted and self.project.manager is UV:  # uv downloads the project's Python there
            python_directory = Path(expand_template(UV_PYTHON_DIRECTORY, env)[0])
            writable_paths.append(str(ensure_private_directory(python_directory)))
        sandbox = build_workspace_sandbox(
            self.checkout_directory,
            config.sandbox_level,
            project=Path(config.repository),
            private_directory=self.private_directory,
            env=env,
            readable=[*config.settings.readable, *(self.access.paths if is_trusted else ())],
            writable=writable_paths,
            hidden=config.hidden_paths,
        )
        return env, self._replace_caches(sandbox, env, is_trusted)

    def _replace_caches(
        self, sandbox: WorkspaceSandbox, env: Mapping[str, str], is_trusted: bool
    ) -> WorkspaceSandbox:
        """Mount Travis's own download cache at the usual path, which installed files refer to."""
        manager = self.project.manager
        paths = [*expand_template(template, env) for template in manager.cache_paths]
        paths += list_configured_caches(env) if paths else []
        if paths and self.access.has_credentials:
            # Install scripts run programs from other caches too, such as ~/.cache/prisma.
            paths += filter(os.path.isdir, prepare_shared_caches(env))
        is_overlaid = not is_trusted and bubblewrap.has_overlays()
        has_shared_source = is_trusted or is_overlaid
        source_root = get_cache_directory() if has_shared_source else self.private_directory
        mounts = []
        for path in list_outermost_paths(map(os.path.realpath, paths)):
            source = ensure_private_directory(source_root / "downloads" / path.replace("/", "-"))
            os.makedirs(path, exist_ok=True)  # the sandbox cannot create a mount point under `/`
            mounts.append((str(source), path))
        if is_overlaid:
            return sandbox.add_overlay_mounts(mounts)
        writable_mounts = (*sandbox.policy.writable_mounts, *mounts)
        return replace(sandbox, policy=sandbox.policy._replace(writable_mounts=writable_mounts))
