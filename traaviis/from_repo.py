"""Create an environment from a repository: run its tests, and record which must pass."""

import posixpath
import re
import shlex
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio

from travis.callbacks import ignore
from travis.git import ChangeKind
from travis.traaviis.authoring import repository_export
from travis.traaviis.authoring.detected_setup import TaskCommands, detect_task_commands
from travis.traaviis.authoring.fix_validation import TestFilter, select_required_tests
from travis.traaviis.authoring.scaffolds import build_repository_scaffold
from travis.traaviis.pack import pack
from travis.traaviis.profiles.strict.agent import capture_patch
from travis.traaviis.profiles.strict.setup_cache import SetupResult
from travis.traaviis.profiles.strict.task_config import RUNNER
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.sessions import EpisodeOptions, EpisodeSession, open_session
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.safe_paths import try_read_member
from travis.traaviis.storage.temp_directories import (
    create_scratch_directory,
    require_empty_directory,
    stage_directory,
)
from travis.traaviis.tasks import open_task
from travis.traaviis.verification.protected_files import (
    find_protected_changes,
    is_test_path,
)
from travis.traaviis.verification.shell_parser import find_invocations

_TESTS_PLACEHOLDER = "{tests}"
_RUNNABLE_TEST_FILE = re.compile(r"\.(py|[cm]?[jt]sx?|rb|php|exs|lua|sh|bats|feature)$")
# Report locations of the runners that cannot be redirected through environment variables.
_REPORT_GLOBS = {
    "mvn": "**/target/surefire-reports/*.xml",
    "gradle": "**/build/test-results/**/*.xml",
}


class TaskRequest(NamedTuple):
    repository: Path
    test: str | None  # None selects the project's own test command
    objective: str
    fix: str | None = None
    setup: str | None = None  # None installs the detected dependencies, and "" installs nothing
    agent_seconds: float = 1800
    test_seconds: float = 600
    test_network: bool = False
    base: str | None = None  # defaults to the parent of `fix`
    name: str | None = None  # defaults to the repository's directory name
    hidden_test_paths: tuple[str, ...] = ()  # extra paths to treat as tests
    test_filter: TestFilter = list

    def get_shared_settings(self) -> Document:
        """Return the settings that all tasks of a suite share."""
        keys = ("test", "setup", "agent_seconds", "test_seconds", "test_network")
        return {key: getattr(self, key) for key in keys}


class _FixCheckout(NamedTuple):
    directory: Path
    changes: Mapping[str, ChangeKind]


class _EnvironmentDraft(NamedTuple):
    base_commit: str | None
    included_paths: list[str]
    test_plan: Document
    fix: _FixCheckout | None
    setup: str


async def init_from_repo(
    request: TaskRequest, destination: Path, options: EpisodeOptions
) -> Document:
    """Write a scaffold to `destination` and return a report. On `Refusal`, nothing is written."""
    require_empty_directory(destination)
    options = options._replace(hidden_paths=(*options.hidden_paths, str(destination.absolute())))
    run_in_thread = trio.to_thread.run_sync
    with (
        stage_directory(destination) as staging_directory,
        create_scratch_directory(staging_directory.parent) as scratch_directory,
    ):
        draft = await run_in_thread(
            _create_draft, request, staging_directory, scratch_directory, options
        )
        task = await run_in_thread(open_task, scratch_directory / "package")
        async with open_session(task, options) as session:
            patch = await run_in_thread(_build_fix_patch, draft.fix, session) if draft.fix else None
            plan_fields, failing_tests = await select_required_tests(
                session, patch, request.test_filter
            )
        _write_documents(
            staging_directory, request, draft._replace(test_plan=draft.test_plan | plan_fields)
        )
        if patch:
            (staging_directory / "fix.patch").write_bytes(patch)
    return {
        "directory": str(destination.absolute()),
        "substrate_profile": task.document["substrate_profile"],
        "identity": "unresolved",
        "base_revision": draft.base_commit,
        "subject_files": len(draft.included_paths),
        "hidden_files": sorted(task.hidden_tests.digests if task.hidden_tests else ()),
        "named_tests": len(plan_fields.get("must_pass", ())),
        "failing_tests": failing_tests,
        "confirmed": draft.fix is not None,
    }


def _create_draft(
    request: TaskRequest, staging_directory: Path, scratch_directory: Path, options: EpisodeOptions
) -> _EnvironmentDraft:
    """Write and pack a preliminary environment, which has no test requirements yet."""
    repository = request.repository.resolve()
    base_commit, fix_commit = _resolve_commits(repository, request)
    included_paths = repository_export.export_tracked_files(
        repository,
        fix_commit and base_commit,
        staging_directory / "subject",
        options.report_progress,
    )
    subject_directory = staging_directory / "subject"
    commands = detect_task_commands(subject_directory, included_paths, request.test, request.setup)
    if not request.test:
        options.report_progress(f"Using the project's test command: {commands.test}")
    test_plan, fix = _build_initial_test_plan(request, commands, subject_directory), None
    if base_commit and fix_commit:
        repository_export.export_tracked_files(
            repository, fix_commit, scratch_directory / "fixed", ignore
        )
        fix = _FixCheckout(
            scratch_directory / "fixed",
            repository_export.list_changed_files(
                repository_export.open_repository(repository), base_commit, fix_commit
            ),
        )
        test_plan |= _hide_tests(fix, request, commands.test, staging_directory)
    elif _TESTS_PLACEHOLDER in commands.test:
        raise Refusal(
            RefusalCode.FIX_UNKNOWN,
            f"{_TESTS_PLACEHOLDER} expands to a fix's test files, so it requires --fix.",
        )
    _write_documents(
        staging_directory,
        request,
        draft := _EnvironmentDraft(base_commit, included_paths, test_plan, fix, commands.setup),
    )
    pack(staging_directory, scratch_directory / "package")
    return draft


def _resolve_commits(repository: Path, request: TaskRequest) -> tuple[str | None, str | None]:
    if (fix_revision := request.fix) is None:
        return repository_export.resolve_commit(repository, "HEAD"), None
    if (fix_commit := repository_export.resolve_commit(repository, fix_revision)) is None:
        raise Refusal(
            RefusalCode.FIX_UNKNOWN, f"There is no commit {fix_revision} in {repository}."
        )
    if (
        base_commit := repository_export.resolve_commit(
            repository, request.base or fix_commit + "^"
        )
    ) is None:
        raise Refusal(
            RefusalCode.FIX_UNKNOWN,
            f"The commit {fix_revision} has no parent to use as the subject.",
        )
    return base_commit, fix_commit


def _build_initial_test_plan(
    request: TaskRequest, commands: TaskCommands, subject_directory: Path
) -> Document:
    test_plan: Document = {"command": commands.test, "timeout_seconds": request.test_seconds}
    if request.test_network or commands.test_variables:
        network = "unrestricted" if request.test_network else "disabled"
        test_plan["run_policy"] = {"runner_profile": RUNNER, "network": network}
        if commands.test_variables:
            test_plan["run_policy"]["environment"] = commands.test_variables
    programs = {
        c.program.removesuffix("w")
        for c in find_invocations([commands.test], partial(try_read_member, subject_directory))
    }
    if reports := [glob for program, glob in _REPORT_GLOBS.items() if program in programs]:
        test_plan["reports"] = reports
    return test_plan


def _hide_tests(
    fix: _FixCheckout, request: TaskRequest, test_command: str, staging_directory: Path
) -> Document:
    """Copy the tests that `fix` changed to `hidden/`, and return the matching test plan fields."""
    readers = (
        partial(try_read_member, staging_directory / "subject"),
        partial(try_read_member, fix.directory),
    )
    protected_files = find_protected_changes(fix.changes, [test_command], *readers)
    paths = {p.path for p in protected_files if not p.merged_content}
    paths.update(
        path for path in fix.changes if is_test_path(path) or path in request.hidden_test_paths
    )
    test_plan: Document = {}
    runnable_paths = []
    for path in sorted(paths):
        if fix.changes[path] == "deleted":
            test_plan.setdefault("removed", []).append(path)
        elif (fix.directory / path).is_file():
            repository_export.copy_file(fix.directory / path, staging_directory / "hidden" / path)
            test_plan["hidden"] = "hidden"
            if is_test_path(posixpath.basename(path)) and _RUNNABLE_TEST_FILE.search(path):
                runnable_paths.append(f"./{path}" if path.startswith("-") else path)
    return test_plan | {
        "command": test_command.replace(_TESTS_PLACEHOLDER, shlex.join(runnable_paths))
    }


def _build_fix_patch(fix: _FixCheckout, session: EpisodeSession) -> bytes:
    """Return `fix` as a patch, captured in the same way as an agent's edits."""
    session.workspace.reset()
    for path, change in sorted(fix.changes.items(), key=lambda item: item[1] != "deleted"):
        session.workspace.delete(path)
        if change != "deleted" and (fix.directory / path).exists():
            repository_export.copy_file(fix.directory / path, session.workspace.clear_path(path))
    return capture_patch(session, SetupResult())[0] or b""


def _write_documents(
    staging_directory: Path, request: TaskRequest, draft: _EnvironmentDraft
) -> None:
    files = build_repository_scaffold(
        request.name or request.repository.resolve().name,
        request.objective.strip().partition("\n")[0],
        include=draft.included_paths,
        objective=request.objective,
        tests=draft.test_plan,
        weights={"tests": 1},
        agent_seconds=request.agent_seconds,
        base_revision=draft.base_commit,
        **({"setup": {"command": draft.setup}} if draft.setup else {}),
    )
    for path, data in files.items():
        (staging_directory / path).write_bytes(data)
