"""Prepare a clean checkout of one commit, and run checks in it."""

import os
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import msgspec
import trio
from msgspec.structs import replace

from travis.actors.providers.auth.environment import strip_credentials
from travis.callbacks import ignore
from travis.errors import TravisError
from travis.files import remove_tree
from travis.git import as_repository
from travis.mailbox.records import CheckResult
from travis.supervisor import process
from travis.supervisor.sandbox.builder import build_workspace_sandbox
from travis.supervisor.sandbox.workspace import WorkspaceSandbox, append_explanation, wrap_command
from travis.supervisor.shell import SHELL
from travis.traaviis.dependencies.manifest_paths import has_manifest
from travis.traaviis.verification import junit
from travis.traaviis.verification.decision.experiments import CheckRun
from travis.traaviis.verification.runners.evaluation import (
    FailureReason,
    TestRequirements,
    TestRun,
    evaluate_test_run,
)
from travis.traaviis.verification.runners.instrumentation import instrument_runners
from travis.traaviis.verification.runners.reports import TestReport, read_test_report
from travis.traaviis.verification.runners.results import TestSelector
from travis.traaviis.verification.shell_parser import FileReader, Invocation, find_invocations
from travis.workers.credentials import append_withheld_hint, find_suspected_names
from travis.workers.dependencies.config import DEPENDENCY_DIRECTORIES
from travis.workers.gate.checkout_pool import lease_directory
from travis.workers.gate.config import GateConfig
from travis.workers.gate.isolation import isolate_sandbox
from travis.workers.git.checkout_content import apply_filters
from travis.workers.git.checkout_setup import (
    build_workspace_environment,
    list_ignored_paths,
    preserve_import_redirect,
    set_up_checkout,
)
from travis.workers.git.scratch_clone import ScratchClone, remove_untracked_files
from travis.workers.git.submodules import add_submodules
lazy from travis.workers.dependencies.checkout import provide_dependencies, run_prepare_commands

_MAX_OUTPUT_LENGTH = 6000
# Summary lines, for runners that the hooks do not reach: unittest, Jest and Vitest, Mocha,
# Node, Go, Cargo, RSpec and Minitest.
_TEST_SUMMARY_PATTERN = re.compile(
    r"(?m)^(?:Ran [1-9]\d* tests?|\s*Tests:?\s.*\d+ (?:passed|failed)"
    r"|\s*[1-9]\d* (?:passing|failing)"
    r"|(?:#|\u2139) tests [1-9]|(?:ok|FAIL)\s+\S+\s+(?:[\d.]+s|\(cached\))|test result: "
    r"|[1-9]\d* (?:examples?|runs), )"
)
_ZERO_TESTS_PATTERN = re.compile(
    r"(?m)^\s*(?:Ran 0 tests|(?:#|\u2139) tests 0|0 passing|No test\w* (?:\w+ )?found)"
)
# pytest prints the path of the gate's JUnit report, which is of no use to the reader.
_REPORT_PATH_LINE_PATTERN = re.compile(r"(?m)^-* ?generated xml file: .*\n")
_CONFIG_SUFFIXES = (".ini", ".toml", ".cfg")
NO_TESTS_PROBLEM = "exited 0 without running its tests"
FAILED_TESTS_PROBLEM = "exited 0 although tests failed"


class Checkout(msgspec.Struct, frozen=True):
    """A checkout that is set up for checks. It can run one check at a time."""

    gate_config: GateConfig
    directory: Path
    read_file: FileReader  # reads the commit, without later modifications
    env: Mapping[str, str]
    sandbox: WorkspaceSandbox | None
    dependency_variables: Mapping[str, str] = {}  # the part of `env` that selects its dependencies


async def run_checks(
    gate_config: GateConfig,
    commit: str,
    modify_checkout: Callable[[ScratchClone], object] = ignore,
    selection: Sequence[TestSelector] | None = None,
    is_isolated: bool = False,
) -> list[CheckRun]:
    """Run `gate_config.checks` in a clean checkout. See `open_checkout` and `run_check`."""
    async with open_checkout(gate_config, commit, modify_checkout, is_isolated) as checkout:
        return [await run_check(checkout, command, selection) for command in gate_config.checks]


@asynccontextmanager
async def open_checkout(
    gate_config: GateConfig,
    commit: str,
    modify_checkout: Callable[[ScratchClone], object] = ignore,
    is_isolated: bool = False,
) -> AsyncIterator[Checkout]:
    """Yield the result of `prepare_checkout`, in a directory from the pool of kept checkouts.

    With `is_isolated`, which requires `can_isolate`, its checks cannot affect another run's.
    """
    pool_directory = gate_config.checkout_pool_directory or gate_config.scratch_directory / "pool"
    stack = ExitStack()
    try:
        directory = await trio.to_thread.run_sync(
            stack.enter_context, lease_directory(pool_directory, gate_config.repository)
        )
        gate_config = replace(gate_config, scratch_directory=directory)
        stack.callback(_remove_run_output, gate_config)
        checkout = await prepare_checkout(gate_config, commit, modify_checkout)
        if is_isolated:
            assert checkout.sandbox
            sandbox = await trio.to_thread.run_sync(isolate_sandbox, checkout.sandbox, directory)
            checkout = replace(checkout, sandbox=sandbox)
        yield checkout
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(stack.close)


def _get_checkout_directory(gate_config: GateConfig) -> Path:
    # Some builds read the name of the project's directory.
    return gate_config.scratch_directory / "checkout" / Path(gate_config.repository).name


def _remove_run_output(gate_config: GateConfig) -> None:
    """Remove dependencies, build output and copied files, so that only tracked files are kept."""
    remove_untracked_files(_get_checkout_directory(gate_config))
    for name in ("reports", "private"):
        remove_tree(gate_config.scratch_directory / name)


async def prepare_checkout(
    gate_config: GateConfig, commit: str, modify_checkout: Callable[[ScratchClone], object] = ignore
) -> Checkout:
    """Check out `commit`, call `modify_checkout`, and add its dependencies or run `setup`.

    Concurrent checkouts each need their own `gate_config.scratch_directory`.
    """
    directory = _get_checkout_directory(gate_config)

    def create_checkout() -> Checkout:
        clone = ScratchClone(gate_config.repository, directory)
        clone.check_out_clean(commit)
        modify_checkout(clone)
        add_submodules(Path(gate_config.repository), directory)
        env = build_workspace_environment(
            strip_credentials(gate_config.env), gate_config.repository, directory
        )
        # Cargo trusts modification times, so it would take another checkout's build for this one's.
        env.pop("CARGO_TARGET_DIR", None)
        sandbox = _build_sandbox(gate_config, directory, env)
        if clone.has_filter_attributes():
            wrap_git = partial(sandbox.wrap_command, cwd=directory) if sandbox else None
            repository = as_repository(directory)._replace(env=env, wrap_command=wrap_git)
            apply_filters(repository, clone.user_config)
        return Checkout(gate_config, directory, clone.make_file_reader(commit), env, sandbox)

    checkout = await _add_dependencies(await trio.to_thread.run_sync(create_checkout), commit)
    await set_up_checkout(
        gate_config.repository,
        directory,
        gate_config.settings,
        checkout.env,
        checkout.sandbox,
        gate_config.withheld_names,
    )
    return checkout


async def _add_dependencies(checkout: Checkout, commit: str) -> Checkout:
    """Return `checkout` with the dependencies of `commit` in its files, variables and sandbox."""
    config, directory = checkout.gate_config.get_install_config(), checkout.directory
    if config is None or not await trio.to_thread.run_sync(has_manifest, directory):
        return checkout
    can_mount = checkout.gate_config.can_mount_dependencies
    dependencies = await provide_dependencies(
        config, commit, directory, checkout.env, can_mount=can_mount
    )
    env = {**checkout.env, **dependencies.variables}
    sandbox = checkout.sandbox and checkout.sandbox.add_overlay_mounts(dependencies.overlay_mounts)
    await run_prepare_commands(config, dependencies, directory, env, sandbox)
    return replace(checkout, env=env, sandbox=sandbox, dependency_variables=dependencies.variables)


def _build_sandbox(
    gate_config: GateConfig, checkout_directory: Path, env: Mapping[str, str]
) -> WorkspaceSandbox | None:
    """Return the worker's kind of sandbox, because the checks run the worker's code."""
    if gate_config.sandbox_level is None:
        return None
    (gate_config.scratch_directory / "reports").mkdir(exist_ok=True)
    remove_tree(gate_config.scratch_directory / "private")
    project = Path(gate_config.repository)
    dependency_paths = (
        p for p in list_ignored_paths(project) if Path(p).name in DEPENDENCY_DIRECTORIES
    )
    preserved_paths = [
        *(project / path for path in dependency_paths),
        *map(Path, gate_config.readable_paths),
    ]
    return build_workspace_sandbox(
        checkout_directory,
        gate_config.sandbox_level,
        project=project,
        private_directory=gate_config.scratch_directory / "private",
        env=env,
        readable=[*gate_config.readable_paths, *gate_config.settings.readable],
        writable=[str(gate_config.scratch_directory / "reports"), *gate_config.settings.writable],
        hidden=gate_config.hidden_paths,
        mirrored=list(_find_mirror_mounts(checkout_directory, project, preserved_paths)),
        commands=[gate_config.settings.setup or "", *gate_config.checks],
    )


def _find_mirror_mounts(
    clone_directory: Path, project_directory: Path, preserved_paths: Sequence[Path]
) -> Iterator[tuple[str, str]]:
    """Yield mounts of the clone's code over the user's, which editable installs refer to."""
    for clone_path in clone_directory.iterdir():
        project_path = project_directory / clone_path.name
        is_same_type = clone_path.is_dir() == project_path.is_dir() and not (
            clone_path.is_symlink() or project_path.is_symlink()
        )
        if (
            clone_path.name.startswith(".")
            or not (is_same_type and project_path.exists())
            or project_path in preserved_paths
        ):
            continue
        if any(path.is_relative_to(project_path) for path in preserved_paths):
            yield from _find_mirror_mounts(clone_path, project_path, preserved_paths)
        elif clone_path.is_dir() or clone_path.suffix in (".py", ".js"):
            yield str(clone_path), str(project_path)


async def run_check(
    checkout: Checkout,
    command: str,
    selection: Sequence[TestSelector] | None = None,
    timeout_seconds: float | None = None,
) -> CheckRun:
    """Run `command` in `checkout`. `timeout_seconds` defaults to that of the gate.

    With a `selection`, the command's test runners omit other tests where they can. Use only the
    `test_cases` of such a run: its exit code may reflect, for example, a coverage threshold.
    """
    gate_config = checkout.gate_config
    if timeout_seconds is None:
        timeout_seconds = gate_config.timeout_seconds
    report_directory = gate_config.scratch_directory / "reports"

    def instrument_command() -> tuple[list[Invocation], dict[str, str], bool]:
        remove_tree(report_directory)
        report_directory.mkdir()
        invocations = find_invocations([command], checkout.read_file)
        env = instrument_runners(
            report_directory, checkout.directory, checkout.env, invocations, selection
        )
        # `preserve_import_redirect` prepends this variable to a PYTHONPATH that `command` sets.
        env["TRAVIS234_REDIRECT"] = os.pathsep.join(env["PYTHONPATH"].split(os.pathsep)[:2])
        if selection is not None:
            # Cached bytecode would hide an edit of the same size within the same second.
            env["PYTHONDONTWRITEBYTECODE"] = "1"
        # A script or a Makefile may not reach its runner, so only a direct call must report.
        is_report_expected = junit.should_expect_report(
            command, lambda p: checkout.read_file(p) if p.endswith(_CONFIG_SUFFIXES) else None
        )
        return invocations, env, is_report_expected

    invocations, env, is_report_expected = await trio.to_thread.run_sync(instrument_command)
    # Without these, `pytest | tail` would always pass, and only a script's last line would count.
    shell_flags = "-eo" if "\n" in command.strip() else "-o"
    argv = wrap_command(
        checkout.sandbox,
        [SHELL, shell_flags, "pipefail", "-c", preserve_import_redirect(command)],
        checkout.directory,
    )
    output = process.TailBuffer(2**18)
    process_result = await process.run_process(
        argv, cwd=checkout.directory, env=env, stdout=output, timeout=timeout_seconds
    )
    text = output.get_redacted_text().replace(f"{checkout.directory}{os.sep}", "")
    report, problem = TestReport({}), None
    try:
        report = await trio.to_thread.run_sync(
            read_test_report, report_directory, checkout.directory, invocations
        )
    except TravisError as error:
        problem = f"left a bad report. {error}"
    if process_result.timed_out:
        problem = f"was still running after {timeout_seconds:g} s"
    elif process_result.exit_code or not problem:
        requirements = TestRequirements(command, is_report_expected and not report.is_listing)
        problem = _describe_problem(process_result.exit_code, text, report, requirements)

    display_text = _REPORT_PATH_LINE_PATTERN.sub("", text)[-_MAX_OUTPUT_LENGTH:]
    suspected_names = []
    if problem:
        display_text = append_explanation(
            checkout.sandbox, command, display_text, checkout.directory
        )
        suspected_names = find_suspected_names(gate_config.withheld_names, command, display_text)
    passed_count = sum(case.outcome == "passed" for case in report.test_cases.values())
    result = CheckResult(
        command=command,
        passed=problem is None,
        exit_code=process_result.exit_code,
        seconds=round(process_result.duration_seconds, 2),
        output=display_text,
        problem=problem,
        withheld=suspected_names or None,
        tests_passed=passed_count if report.runners else None,
    )
    has_summary = bool(_TEST_SUMMARY_PATTERN.search(text))
    return CheckRun(result, report.test_cases, has_summary, process_result.timed_out)


def _describe_problem(
    exit_code: int, output: str, report: TestReport, requirements: TestRequirements
) -> str | None:
    """Return why a check that exited with `exit_code` did not pass, or None if it passed."""
    outcomes = {test_id: test_case.outcome for test_id, test_case in report.test_cases.items()}
    if _ZERO_TESTS_PATTERN.search(output) and not _TEST_SUMMARY_PATTERN.search(output):
        requirements = requirements._replace(is_report_expected=True)
    test_run = TestRun(exit_code, False, outcomes or None, output)
    failure = evaluate_test_run(test_run, requirements)
    if failure is None:
        return None if report.is_complete else NO_TESTS_PROBLEM
    if exit_code:
        suffix = " (it cannot start)" if exit_code in (126, 127) else ""
        return f"exited {exit_code}{suffix}"
    if failure.names or failure.reason is FailureReason.SUMMARY:
        return FAILED_TESTS_PROBLEM
    return NO_TESTS_PROBLEM


def format_check_failures(results: Sequence[CheckResult]) -> str:
    message = " ".join(
        f"`{result.command}` {result.problem}." for result in results if not result.passed
    )
    return append_withheld_hint(message, sorted({*(result.withheld or ()) for result in results}))
