"""The working copy, HOME, environment variables and sandbox policy of a strict command."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from travis.files import remove_tree
from travis.paths import get_agent_directory
from travis.supervisor.sandbox import bubblewrap, toolchain
from travis.traaviis.execution.command_runner import CommandSpec
from travis.traaviis.profiles.strict.task_config import NetworkAccess, TaskConfig, parse_task_config
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.sessions import EpisodeOptions, EpisodeSession
from travis.traaviis.storage.temp_directories import ensure_empty_directory

_CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "PIP_CERT"),
)
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_PROJECT_BIN_DIRECTORIES = (".venv/bin", "venv/bin", "node_modules/.bin")


def is_sandboxed(task_config: TaskConfig, options: EpisodeOptions) -> bool:
    """Return whether commands are sandboxed. Raise `Refusal` if required but unavailable."""
    if not options.sandbox:
        return False
    unavailable_reason = bubblewrap.get_unavailable_reason()
    if unavailable_reason and task_config.needs_sandbox:
        raise Refusal(
            RefusalCode.SANDBOX_UNAVAILABLE,
            f"This task hides tests or disables the network, but {unavailable_reason}."
            " Or pass --no-sandbox to run it with neither enforced.",
        )
    return not unavailable_reason


def build_sandbox_metadata(
    task_config: TaskConfig, options: EpisodeOptions, **networks: NetworkAccess
) -> dict[str, str]:
    """Return the receipt's `sandbox` field. `networks` are the settings other than the tests'."""
    if task_config.test_plan:
        networks["tests_network"] = task_config.test_plan.run_policy.network
    if is_sandboxed(task_config, options):
        return {"filesystem": "bubblewrap", **networks}
    return {"filesystem": "none", **dict.fromkeys(networks, "unrestricted")}


class CommandSandbox:
    """`directory` contains `home`, `tmp` and `io` (the task, result and report files)."""

    def __init__(self, session: EpisodeSession, directory: Path, work_directory: Path) -> None:
        self.work_directory, self.home_directory, self.io_directory = (
            work_directory,
            directory / "home",
            directory / "io",
        )
        for path in (self.home_directory, self.io_directory, directory / "tmp"):
            ensure_empty_directory(path)
        self.is_enabled = is_sandboxed(parse_task_config(session.task.document), session.options)
        self._readable_paths = session.options.readable_paths
        self._hidden_paths = (
            str(session.task.origin),
            str(get_agent_directory()),
            *session.options.hidden_paths,
        )
        self._overlays: dict[Path, Path] = {}

    def translate_path(self, path: Path) -> str:
        """Return `path` as the command sees it. Sandbox paths are the same in every episode."""
        if not self.is_enabled:
            return str(path)
        mount_root = next(
            mount_root
            for mount_root in (self.work_directory, self.home_directory, self.io_directory)
            if path.is_relative_to(mount_root)
        )
        return str(Path("/trvs", mount_root.name, path.relative_to(mount_root)))

    def mount_overlay(self, source: Path, target: Path, *, force_copy: bool = False) -> None:
        """Expose `source` at `target` by an overlay or a copy, so that writes never modify it."""
        remove_tree(target)
        is_directory = source.is_dir() and not source.is_symlink()
        if is_directory and self.is_enabled and not force_copy and bubblewrap.has_overlays():
            target.mkdir()
            self._overlays[target] = source
            return
        completed_process = subprocess.run(
            ["cp", "-PRp", source, target], capture_output=True, check=False
        )
        if completed_process.returncode:
            raise Refusal(
                RefusalCode.SETUP_FAILED, completed_process.stderr.decode(errors="replace").strip()
            )

    def build_search_path(self) -> str:
        """Return PATH, starting with the project's bin directories that the setup created."""
        top_level_names = os.listdir(self.work_directory)
        bin_directories = [
            self.work_directory / n
            for n in _PROJECT_BIN_DIRECTORIES
            if n.partition("/")[0] in top_level_names
        ]
        existing_directories = (
            f for f in bin_directories if (self._overlays.get(f.parent, f.parent) / f.name).is_dir()
        )
        return os.pathsep.join(
            [*map(self.translate_path, existing_directories), *_get_host_search_path()]
        )

    def build_command(
        self,
        argv: Sequence[str],
        network: NetworkAccess,
        timeout: float,
        *,
        package_env: Mapping[str, str],
        variables: Mapping[str, str],
        programs: Sequence[str] = (),
        readable_paths: Sequence[str] = (),
    ) -> CommandSpec:
        has_network = network == "unrestricted"
        names = (
            (*_CERTIFICATE_VARIABLES, *_PROXY_VARIABLES, *map(str.lower, _PROXY_VARIABLES))
            if has_network
            else ()
        )
        env = {name: os.environ[name] for name in names if name in os.environ}
        env |= {"PATH": self.build_search_path(), "HOME": self.translate_path(self.home_directory)}
        env["TMPDIR"] = "/tmp" if self.is_enabled else str(self.home_directory.with_name("tmp"))
        defaults = {
            "LANG": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8",
            **toolchain.get_tool_home_variables(os.environ),
        }
        policy = None
        if self.is_enabled:
            certificate_paths = (
                env[name] for name in _CERTIFICATE_VARIABLES if env.get(name, "").startswith("/")
            )
            policy = bubblewrap.SandboxPolicy(
                (
                    *toolchain.find_toolchain_paths(os.environ, programs),
                    *certificate_paths,
                    *readable_paths,
                    *self._readable_paths,
                ),
                tuple(
                    (str(mount_root), self.translate_path(mount_root))
                    for mount_root in (self.work_directory, self.home_directory, self.io_directory)
                ),
                tuple(
                    (str(source), self.translate_path(target))
                    for target, source in self._overlays.items()
                ),
                self._hidden_paths,
                has_network,
            )
        cwd = self.translate_path(self.work_directory)
        return CommandSpec(
            argv, cwd, {**env, **variables}, {**defaults, **package_env}, timeout, policy
        )


def _get_host_search_path() -> list[str]:
    return [directory for directory in os.get_exec_path() if directory.startswith("/")]
