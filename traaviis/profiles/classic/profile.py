"""Run and score a task that declares TRAAVIIS's verifiers."""

import os
import re
import stat
from collections.abc import Collection, Sequence
from pathlib import Path

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.supervisor.process import OutputSink
from travis.traaviis.execution.command_runner import (
    CommandSpec,
    HeadBuffer,
    build_launch_argv,
    combine_sinks,
    execute_command,
    find_program,
)
from travis.traaviis.execution.working_copy import WorkingCopy
from travis.traaviis.profiles.classic import tests_verifier
from travis.traaviis.profiles.classic.patch_applier import apply_classic_patch
from travis.traaviis.profiles.classic.patch_normalizer import normalize_patch
from travis.traaviis.profiles.classic.run_policy import RUNNER as RUNNER
from travis.traaviis.profiles.classic.run_policy import parse_agent_policy
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring import finding_verifier
from travis.traaviis.scoring.pinned_worlds import verify_pinned_worlds
from travis.traaviis.sessions import (
    EpisodeOptions,
    EpisodeSession,
    Submission,
    Verdict,
    build_trace,
    find_write_violations,
)
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.content_ids import compute_content_id
from travis.traaviis.storage.file_hashing import normalize_line_endings
from travis.traaviis.storage.file_trees import get_exact_mode
from travis.traaviis.storage.safe_paths import MAX_READ_BYTES
from travis.traaviis.tasks import Task
from travis.traaviis.wrl.compiler import get_identity_verifier_version


def validate_task(task: Task, options: EpisodeOptions) -> None:
    parse_agent_policy(task.document)
    if options.agent_variables or options.home:
        message = "This task defines the agent's complete environment"
        raise TravisError(ErrorCode.USAGE, f"{message}, so --env, --home and keys are not allowed.")


def get_verifier_version(signal: str) -> str:
    if signal == "identity":
        return get_identity_verifier_version()
    return f"traaviis.{signal.replace('_', '-')}-impl.v1"


def describe_toolchain(task: Task) -> Document:
    return tests_verifier.describe_plan_toolchain(task.document.get("test_plan"))


def compute_patch_id(patch: bytes) -> str:
    text = normalize_line_endings(patch).decode(errors="replace")
    return compute_content_id("patch", {"patch_version": "residency.patch.v1", "diff": text})


def build_prompt(task: Task) -> str:
    # Stored format: an agent's output, which is hashed, depends on this text.
    policy = parse_agent_policy(task.document)
    return (
        f"{task.objective}\n\nWrite your change to {policy.patch_path} as a unified diff, and your"
        f" finding to {policy.result_path} as:\n{finding_verifier.FINDING_FORMAT}\n"
        "Nothing else is scored.\n"
    )


async def run_agent(
    session: EpisodeSession, argv: Sequence[str], stdout_sink: OutputSink = ignore
) -> Submission:
    policy, work_directory = parse_agent_policy(session.task.document), session.workspace.root
    await session.run_blocking(session.workspace.reset)
    search_path = os.defpath + os.pathsep + os.environ.get("PATH", "")
    program = find_program(argv[0], work_directory, search_path) or find_program(
        argv[0], Path.cwd(), ""
    )
    agent_argv = [*build_launch_argv(argv[0], program), *argv[1:]]
    stdout, stderr = HeadBuffer(policy.output_limit), HeadBuffer(policy.output_limit)
    command = CommandSpec(agent_argv, str(work_directory), {}, policy.environment, policy.timeout)
    command = command._replace(stdin=build_prompt(session.task).encode())
    exit_code = await execute_command(command, combine_sinks(stdout, stdout_sink), stderr)
    file_changes = await session.run_blocking(_collect_file_changes, session.workspace)
    changed_paths = [*file_changes["created"], *file_changes["modified"], *file_changes["deleted"]]
    violations = find_write_violations(changed_paths, policy.writable_paths)
    redacted_argv = session.redactor.redact_argv(argv)
    redacted_outputs = [
        session.redactor.redact_encoded(bytes(stream.buffer)) for stream in (stdout, stderr)
    ]
    result = session.redactor.redact_encoded(
        finding_verifier.read_result_file(work_directory, policy.result_path)
    )
    patch = finding_verifier.read_agent_file(
        work_directory, policy.patch_path, MAX_READ_BYTES, RefusalCode.PATCH_TOO_LARGE
    )
    if session.redactor.redact_encoded(patch) != patch:
        # Redact only added lines, because the others must match the subject.
        patch = re.sub(
            rb"(?m)^\+.*",
            lambda added_line: session.redactor.redact_encoded(added_line[0]),
            patch,
        )
    trace = build_trace(
        "residency.trace.v1",
        argv=redacted_argv,
        variable_names=list(policy.environment),
        exit_code=exit_code,
        stdout=redacted_outputs[0],
        stderr=redacted_outputs[1],
        file_changes=file_changes,
        result=result,
        violations=violations,
    )
    return Submission(
        finding_verifier.parse_finding(result, lenient=True),
        await session.run_blocking(normalize_patch, patch, session),
        trace,
        RUNNER,
        {},
        redacted_outputs[0],
        redacted_outputs[1],
        (stdout.truncated, stderr.truncated),
        violations,
    )


def _collect_file_changes(workspace: WorkingCopy) -> dict[str, dict[str, str]]:
    files: dict[str, dict[str, str]] = {"created": {}, "modified": {}, "deleted": {}, "modes": {}}
    for path, stat_result in workspace.find_dirty_paths().items():
        original_digest = workspace.content.digests.get(path)
        if stat_result is None or not stat.S_ISREG(stat_result.st_mode):
            if original_digest:
                files["deleted"][path] = original_digest
            continue
        if (current_digest := workspace.compute_digest(path)) != original_digest:
            files["modified" if original_digest else "created"][path] = current_digest
        if original_digest and get_exact_mode(stat_result) != "0644":
            files["modes"][path] = get_exact_mode(stat_result)
    return files


def get_process_metadata(submission: Submission) -> Document:
    termination = "timed_out" if submission.exit_code is None else "exited"
    return {"termination": termination if submission.runner == RUNNER else "not_executed"}


def get_sandbox_metadata(submission: Submission) -> Document:
    if submission.runner == RUNNER:
        return {"filesystem": "observed", "network": "unrestricted"}
    return {"filesystem": "not_applicable", "network": "not_applicable"}


async def verify_submission(
    session: EpisodeSession, submission: Submission, implemented_signals: Collection[str]
) -> dict[str, Verdict]:
    task, patch = session.task, submission.patch
    patched_files = None if patch is None else apply_classic_patch(patch, task.subject.read)

    def read_patched_file(path: str) -> bytes | None:
        return (
            patched_files[path]
            if patched_files and path in patched_files
            else task.subject.read(path)
        )

    # Include unimplemented signals, because a failed run turns them into errors too.
    verdicts = dict.fromkeys(task.signals, Verdict("not_applicable", {}))
    verdicts |= finding_verifier.verify_finding(
        submission.finding, task.subject, implemented_signals, strict=False
    )
    if "patch" in implemented_signals:
        detail = {"reason": "no patch"} if patch is None else {}
        verdicts["patch"] = Verdict("fail" if patched_files is None else "pass", detail)
    if "tests" in implemented_signals:
        verdicts["tests"] = await tests_verifier.verify_tests(session, patched_files)
    if "identity" in implemented_signals:
        verdicts["identity"] = verify_pinned_worlds(
            task.document, None if patched_files is None else read_patched_file, "error"
        )
    if has_run_failed(task, submission):
        return {signal: Verdict("error", verdict.detail) for signal, verdict in verdicts.items()}
    return verdicts


def has_run_failed(task: Task, submission: Submission) -> bool:
    return submission.runner == RUNNER and (
        any(submission.truncated)
        or submission.exit_code not in parse_agent_policy(task.document).allowed_exit_codes
    )
