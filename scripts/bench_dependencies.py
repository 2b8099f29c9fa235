"""Time how long a worker waits for its dependencies, beside the manager's own clean install.

    .venv/bin/python scripts/bench_dependencies.py [--runs N] [MANAGER ...]

The project has over 500 packages, which the first install downloads. Every timed run has warm
caches and starts with no node_modules. Ratios to the clean install are in parentheses.
A manager that is not installed is left out.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import trio

from travis.files import remove_tree
from travis.git import run_git
from travis.paths import AGENT_DIR_VARIABLE
from travis.workers.config import OrchestrationSettings, get_sandbox_level
from travis.workers.dependencies.checkout import CheckoutDependencies, provide_dependencies
from travis.workers.dependencies.config import InstallConfig
from travis.workers.dependencies.delivery import stage_copy
from travis.workers.git.commits import get_identity_variables

DEPENDENCIES = {
    "@babel/preset-env": "^7",
    "eslint": "^9",
    "express": "^5",
    "jest": "^30",
    "webpack": "^5",
}
PACKAGE_MANIFEST_PATTERN = re.compile(r"node_modules/(@[^/]+/)?[^/]+/package\.json$")
# The commands that create the lockfile, and that install from it with a warm cache.
MANAGER_COMMANDS = {
    "npm": ("npm install --no-audit", "npm ci --prefer-offline --no-audit"),
    "pnpm": ("pnpm install --ignore-scripts", "pnpm install --frozen-lockfile"),
    "yarn": ("yarn install", "yarn install --frozen-lockfile --prefer-offline"),
    "bun": ("bun install", "bun install --frozen-lockfile"),
}


def benchmark_manager(manager: str, repository: Path, run_count: int) -> str:
    def run_shell(command: str) -> None:
        subprocess.run(command, shell=True, cwd=repository, check=True, capture_output=True)

    def time_install(install: Callable[[], object]) -> float:
        remove_tree(repository / "node_modules")
        start_time = time.perf_counter()
        install()
        return time.perf_counter() - start_time

    repository.mkdir()
    (repository / "package.json").write_text(json.dumps({"dependencies": DEPENDENCIES}))
    (repository / ".gitignore").write_text("node_modules\n")
    if manager == "pnpm":
        (repository / "pnpm-workspace.yaml").write_text("strictDepBuilds: false\n")
    lock_command, install_command = MANAGER_COMMANDS[manager]
    run_shell(lock_command)
    run_git(repository, "init", "--quiet")
    run_git(repository, "add", "--all")
    run_git(repository, "commit", "--quiet", "-mStart", env=get_identity_variables(repository))
    settings = OrchestrationSettings()
    commit, sandbox_level = (
        run_git(repository, "rev-parse", "HEAD"),
        get_sandbox_level(None, settings),
    )
    config = InstallConfig(str(repository), commit, settings, os.environ, sandbox_level, ["node"])

    def run_provide(can_mount: bool = False) -> CheckoutDependencies:
        return trio.run(
            partial(provide_dependencies, config, commit, repository, {}, can_mount=can_mount)
        )

    (entry_directory,) = run_provide().entry_directories
    manifest_paths = map(str, repository.glob("node_modules/**/package.json"))
    package_count = len(list(filter(PACKAGE_MANIFEST_PATTERN.search, manifest_paths)))
    installs = (
        partial(run_shell, install_command),
        run_provide,
        run_provide,
        partial(run_provide, True),
    )
    samples = []
    for _ in range(run_count):
        stage_copy(
            entry_directory
        )  # as the previous worker does; only the first `run_provide` has it
        samples.append(list(map(time_install, installs)))
    manager_seconds, *times = map(statistics.median, zip(*samples, strict=True))
    cells = [f"{seconds:.2f} s ({seconds / manager_seconds:.2f})" for seconds in times]
    return f"| {manager} | {package_count} | {manager_seconds:.2f} s | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("managers", nargs="*", choices=MANAGER_COMMANDS, help="default: npm")
    parser.add_argument("--runs", type=int, default=2, metavar="N")
    args = parser.parse_args()
    print("| Manager | Packages | Clean install | Staged copy | New copy | Gate checkout |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        os.environ[AGENT_DIR_VARIABLE] = f"{directory}/agent"
        for manager in filter(shutil.which, args.managers or ["npm"]):
            print(benchmark_manager(manager, Path(directory, manager), args.runs), flush=True)


if __name__ == "__main__":
    main()
