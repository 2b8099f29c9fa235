"""Run an agent in a git checkout, and capture its edits as the candidate."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import trio

import travis
from travis.callbacks import ignore
from travis.credentials import is_proxy_variable
from travis.redact import Redactor
from travis.secret_sources import iter_settings_files
from travis.supervisor.process import OutputSink
from travis.traaviis.execution import patches
from travis.traaviis.execution.command_runner import (
    CommandSpec,
    HeadBuffer,
    build_launch_argv,
    combine_sinks,
    execute_command,
    find_program,
)
from travis.traaviis.profiles.strict.command_sandbox import CommandSandbox, build_sandbox_metadata
from travis.traaviis.profiles.strict.setup_cache import (
    SetupResult,
    create_command_sandbox,
    ensure_setup,
)
from travis.traaviis.profiles.strict.task_config import GRADING_NOTICE, RUNNER, parse_task_config
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring import finding_verifier
from travis.traaviis.sessions import EpisodeSession, Submission, build_trace, find_write_violations
from travis.traaviis.storage.snapshots import is_portable_path
from travis.traaviis.tasks import Task

_RESULT_FILE = "result.json"


def build_prompt(task: Task, result_file: str = "$TRVS_RESULT_FILE") -> str:
    # Stored format: an agent's output, which is hashed, depends on this text.
    parts = [task.objective.strip()]
    if test_plan := parse_task_config(task.document).test_plan:
        parts.append(f"Edit the files in the current folder. {GRADING_NOTICE} {test_plan.command}")
    if finding_verifier.is_finding_scored(task):
        parts.append(
            f"Write what you found to {result_file}, citing the files as they were before your"
            f" edits:\n{finding_verifier.FINDING_FORMAT}"
        )
    return "\n\n".join(parts) + "\n"


async def run_agent(
    session: EpisodeSession, argv: Sequence[str], stdout_sink: OutputSink = ignore
) -> Submission:
    task_config = parse_task_config(session.task.document)
    policy = task_config.agent_run_policy
    # Agents print their environment, which also contains the proxy URLs of the user.
    session.redactor.add_variables({k: v for k, v in os.environ.items() if is_proxy_variable(k)})
    session.redactor.add_variables(session.options.agent_variables)
    redacted_argv = session.redactor.redact_argv(argv)
    setup_result = await ensure_setup(session)
    sandbox = await session.run_blocking(_prepare_sandbox, session, setup_result)
    home, exit_code = session.options.home, None
    credential_files = (
        await session.run_blocking(_register_home_secrets, session.redactor, home) if home else []
    )
    with trio.CancelScope() as overflow_scope:
        stdout, stderr = (
            HeadBuffer(policy.max_output_bytes, overflow_scope.cancel) for _ in range(2)
        )
        exit_code = await execute_command(
            _build_agent_command(session, sandbox, argv), combine_sinks(stdout, stdout_sink), stderr
        )
    for path in credential_files:  # the agent may have renewed a login
        session.redactor.add_settings_file(sandbox.home_directory / path)
    result, patch, changed_paths, rejection_code = b"", None, list[str](), None
    finding = finding_verifier.parse_finding(result, lenient=False)
    try:
        patch, changed_paths = await session.run_blocking(capture_patch, session, setup_result)
        if finding_verifier.is_finding_scored(session.task):
            result = session.redactor.redact_encoded(
                finding_verifier.read_result_file(sandbox.io_directory, _RESULT_FILE)
            )
            finding = finding_verifier.parse_finding(result, lenient=False)
    except Refusal as error:
        session.options.report_progress(f"[{error.code}] {error}")
        rejection_code = error.code
    redacted_outputs = [
        session.redactor.redact_encoded(bytes(stream.buffer)) for stream in (stdout, stderr)
    ]
    violations = find_write_violations(changed_paths, policy.writable_paths)
    trace = build_trace(
        "travis.trace.v1",
        argv=redacted_argv,
        variable_names=[*{*policy.environment, *session.options.agent_variables}],
        exit_code=exit_code,
        stdout=redacted_outputs[0],
        stderr=redacted_outputs[1],
        result=result,
        violations=violations,
    )
    sandbox_metadata = build_sandbox_metadata(task_config, session.options, network=policy.network)
    output = (redacted_outputs[0], redacted_outputs[1], (stdout.truncated, stderr.truncated))
    return Submission(
        finding, patch, trace, RUNNER, sandbox_metadata, *output, violations, rejection_code
    )


def _register_home_secrets(redactor: Redactor, home: Path) -> list[Path]:
    """Add the secrets below `home` to `redactor`. Return their files, relative to `home`."""
    return [
        path.relative_to(home)
        for path in iter_settings_files(home)
        if redactor.add_settings_file(path)
    ]


def _prepare_sandbox(session: EpisodeSession, setup_result: SetupResult) -> CommandSandbox:
    session.workspace.reset()
    snapshot_id = session.task.snapshot["snapshot_id"]
    patches.make_checkout(session.workspace.root, setup_result.paths, snapshot_id)
    return create_command_sandbox(session, setup_result, session.options.home)


def capture_patch(
    session: EpisodeSession, setup_result: SetupResult
) -> tuple[bytes | None, list[str]]:
    """Return the working copy's edits, committed or not, as (patch, changed paths)."""
    changes = patches.list_candidate_changes(
        session.workspace, session.directory, setup_result.paths
    )
    if unsupported_paths := [path for path in changes if not is_portable_path(path)]:
        raise Refusal(
            RefusalCode.PATCH_PATH,
            f"A candidate cannot contain a file named {unsupported_paths[0]!a}.",
        )
    if not changes:
        return None, []
    return patches.make_patch(
        session.workspace, changes, session.directory, session.redactor
    ), list(changes)


def _build_agent_command(
    session: EpisodeSession, sandbox: CommandSandbox, argv: Sequence[str]
) -> CommandSpec:
    policy = parse_task_config(session.task.document).agent_run_policy
    files = {
        "TRVS_TASK_FILE": sandbox.io_directory / "task.md",
        "TRVS_RESULT_FILE": sandbox.io_directory / _RESULT_FILE,
    }
    variables = {name: sandbox.translate_path(path) for name, path in files.items()}
    prompt_text = build_prompt(session.task, variables["TRVS_RESULT_FILE"])
    files["TRVS_TASK_FILE"].write_text(prompt_text, encoding="utf-8")
    program = find_program(argv[0], Path.cwd(), os.environ.get("PATH", os.defpath))
    launch_argv = build_launch_argv(argv[0], program)
    args = [_resolve_file_argument(arg, session.task) for arg in argv[1:]]
    readable_paths = [arg for arg in args if os.path.isabs(arg) and os.path.isfile(arg)]
    placeholders = {"{prompt}": prompt_text, "{prompt_file}": variables["TRVS_TASK_FILE"]}
    command = sandbox.build_command(
        [*launch_argv, *(placeholders.get(arg, arg) for arg in args)],
        policy.network,
        policy.timeout_seconds,
        package_env=policy.environment,
        variables={**session.options.agent_variables, **variables, "TRVS_EPISODE": "1"},
        programs=launch_argv[-1:],
        readable_paths=[*readable_paths, *_list_travis_source_paths()],
    )
    return command._replace(stdin=None if placeholders.keys() & args else prompt_text.encode())


def _resolve_file_argument(arg: str, task: Task) -> str:
    """Return `arg` as an absolute path if it names a local file that is not in the subject."""
    is_local_file = os.path.isfile(arg) and os.path.normpath(arg) not in task.subject.digests
    return os.path.abspath(arg) if is_local_file else arg


@cache
def _list_travis_source_paths() -> list[str]:
    """Return Travis's source directories, which an editable install keeps outside its venv."""
    package = Path(travis.__file__).parent
    return [str(package), *(str(part.resolve()) for part in package.iterdir() if part.is_symlink())]
