"""The classic tests verifier: run every command on the subject, then on the patched subject.

Stored format: this module's error messages and `reason` text are hashed into episode ids.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from functools import cache, partial
from hashlib import sha256
from typing import NamedTuple

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.supervisor import process
from travis.supervisor.sandbox import bubblewrap, toolchain
from travis.traaviis.execution.command_runner import (
    MAX_LOG_BYTES,
    CommandSpec,
    execute_command,
    find_program,
)
from travis.traaviis.profiles.classic.run_policy import (
    POLICY_UNSUPPORTED,
    parse_environment,
    parse_exit_codes,
    parse_timeout,
)
from travis.traaviis.refusal import Refusal
from travis.traaviis.sessions import EpisodeSession, PhaseResult, Verdict, normalize_argv
from travis.traaviis.storage.canonical_json import (
    Document,
    get_field,
    get_object_list,
    get_string_list,
)
from travis.traaviis.storage.content_ids import digest_json
from travis.traaviis.storage.file_hashing import hash_file
from travis.traaviis.storage.file_trees import write_file
from travis.traaviis.storage.safe_paths import normalize_safe_path

_VERSION = "traaviis.test-plan.v2"
_TOOLCHAIN = "residency.python-host.v1"
_PHASES = ("baseline", "patched")
_RUN_FAILED = "run failed"


class _TestCommand(NamedTuple):
    command_id: str
    tool: str | None
    args: list[str]  # the complete argv if `tool` is None
    cwd: str
    timeout: float | None
    expected_exit_codes: dict[str, list[int]]


def _parse_test_commands(plan: Document) -> list[_TestCommand]:
    test_commands = []
    for command in get_object_list(plan, "commands", POLICY_UNSUPPORTED):
        cwd = command.get("cwd", ".")
        if cwd not in (".", "./") and normalize_safe_path(cwd) is None:
            raise Refusal(POLICY_UNSUPPORTED, '"cwd" must stay inside the subject')
        if plan.get("test_plan_version") == _VERSION:
            tool, args = (
                get_field(command, "tool", str, POLICY_UNSUPPORTED),
                get_string_list(command, "args", POLICY_UNSUPPORTED),
            )
            hashed_fields = {"tool": tool, "args": args, "cwd": cwd}
            expected_exit_codes = {
                name: parse_exit_codes(get_field(command, name, dict, POLICY_UNSUPPORTED))
                for name in _PHASES
            }
        elif args := get_string_list(command, "argv", POLICY_UNSUPPORTED):
            tool, hashed_fields = None, {"argv": normalize_argv(args), "cwd": cwd}
            expected_exit_codes = {name: [0] for name in _PHASES}
        else:
            raise Refusal(POLICY_UNSUPPORTED, 'a command needs "argv"')
        name = digest_json(hashed_fields).replace("sha256:", "cmd-")
        test_commands.append(
            _TestCommand(
                name,
                tool,
                args,
                normalize_safe_path(cwd) or ".",
                parse_timeout(command),
                expected_exit_codes,
            )
        )
    if not test_commands:
        raise Refusal(POLICY_UNSUPPORTED, "it has no commands")
    return test_commands


def _resolve_tools(plan: Document) -> dict[str, str]:
    """Return the executable path of each tool in `plan`."""
    names = sorted(
        {
            test_command.tool
            for test_command in _parse_test_commands(plan)
            if test_command.tool is not None
        }
    )
    if names and plan.get("toolchain_profile") != _TOOLCHAIN:
        raise Refusal(POLICY_UNSUPPORTED, f"the only toolchain is {_TOOLCHAIN}")
    if unknown_tools := set(names) - {"python", "python3"}:
        raise Refusal(POLICY_UNSUPPORTED, f"{_TOOLCHAIN} has no tool {min(unknown_tools)!r}")
    return {name: os.path.abspath(shutil.which(name) or sys.executable) for name in names}


def describe_plan_toolchain(plan: object) -> Document:
    try:
        tools = _resolve_tools(plan) if isinstance(plan, dict) else {}
    except Refusal:
        tools = {}
    resolved = {name: _describe_executable(program) for name, program in tools.items()}
    return {"profile": _TOOLCHAIN if tools else None, "resolved": resolved}


@cache
def _describe_executable(program: str) -> Document:
    completed_process = subprocess.run(
        [program, "--version"], capture_output=True, text=True, check=False
    )
    return {
        "version": (completed_process.stdout or completed_process.stderr)
        .strip()
        .partition("\n")[0]
        .strip(),
        "executable_digest": "sha256:" + hash_file(program),
    }


async def verify_tests(
    session: EpisodeSession, patched_files: Mapping[str, bytes | None] | None
) -> Verdict:
    plan = session.task.document["test_plan"]
    problem = "bad test_plan"
    try:
        test_commands = _parse_test_commands(plan)
        problem = "unsupported test run_policy"
        env = parse_environment(get_field(plan, "run_policy", dict, POLICY_UNSUPPORTED))
        problem = "toolchain resolution failed"
        tools = _resolve_tools(plan)
    except Refusal as error:
        return Verdict("error", {"reason": f"{problem}: {error}"})

    async def run_phase(phase: str, files: Mapping[str, bytes | None]) -> PhaseResult:
        await session.run_blocking(_prepare_workspace, session, files)
        log, records = process.TailBuffer(MAX_LOG_BYTES), []
        for test_command in test_commands:
            records.append(await _run_test_command(session, test_command, phase, tools, env, log))
            if "error" in records[-1]:
                break
        return PhaseResult(records, bytes(log.buffer))

    baseline_cache, cache_key = (
        session.options.baseline_cache,
        digest_json([session.task.snapshot["snapshot_id"], plan]),
    )
    cached_baseline = baseline_cache.get(cache_key) if baseline_cache else None
    phases = {"baseline": cached_baseline or await run_phase("baseline", {})}
    if patched_files is not None and not _get_phase_failure(phases["baseline"]):
        phases["patched"] = await run_phase("patched", patched_files)
        if cached_baseline and _get_phase_failure(
            phases["patched"]
        ):  # the cached baseline may be stale
            phases["baseline"] = await run_phase("baseline", {})
    if baseline_cache is not None:
        baseline_cache.clear()  # tasks run in order, so only the latest entry is reused
        if not _get_phase_failure(phases["baseline"]):
            baseline_cache[cache_key] = phases["baseline"]
    return _build_verdict(session, phases)


def _get_phase_failure(phase: PhaseResult) -> str | None:
    if "error" in phase.records[-1]:
        return _RUN_FAILED
    exit_codes_match = all(
        record["exit_code"] in record["expected_exit_codes"] for record in phase.records
    )
    return None if exit_codes_match else "did not meet its declared expectation"


def _build_verdict(session: EpisodeSession, phases: Mapping[str, PhaseResult]) -> Verdict:
    detail: Document = {}
    for name in _PHASES:
        if name not in phases:
            return Verdict("fail", {"reason": "no patched tree", **detail})
        detail[name], session.logs[name] = phases[name]
        if problem := _get_phase_failure(phases[name]):
            failed = name == "patched" and problem != _RUN_FAILED
            return Verdict("fail" if failed else "error", {"reason": f"{name} {problem}", **detail})
    return Verdict("pass", detail)


def _prepare_workspace(session: EpisodeSession, files: Mapping[str, bytes | None]) -> None:
    session.workspace.reset()
    for path, data in files.items():
        session.workspace.delete(path)
        if data is not None:
            write_file(session.workspace.clear_path(path), [data])


async def _run_test_command(
    session: EpisodeSession,
    test_command: _TestCommand,
    phase: str,
    tools: Mapping[str, str],
    env: Mapping[str, str],
    log: process.TailBuffer,
) -> Document:
    record = {
        "command_id": test_command.command_id,
        "expected_exit_codes": test_command.expected_exit_codes[phase],
    }
    failure_record = {**record, "exit_code": None, "stdout_digest": None, "stderr_digest": None}
    name, *args = (
        [tools[test_command.tool], *test_command.args] if test_command.tool else test_command.args
    )
    cwd = session.workspace.root / test_command.cwd
    if not cwd.is_dir() or (program := find_program(name, cwd, os.defpath)) is None:
        is_permission_denied = cwd.is_dir() and "/" in name and (cwd / name).exists()
        return {
            **failure_record,
            "error": "PermissionError" if is_permission_denied else "FileNotFoundError",
        }
    hashers = {"stdout_digest": sha256(), "stderr_digest": sha256()}

    def record_output(key: str, data: bytes) -> None:
        hashers[key].update(data)
        log(data)

    command = CommandSpec(
        [program, *args], str(cwd), {}, env, test_command.timeout, _build_sandbox_policy(session)
    )
    try:
        exit_code = await execute_command(
            command, *(partial(record_output, key) for key in hashers)
        )
    except TravisError as error:
        if error.code != ErrorCode.CANNOT_START:
            raise
        return {**failure_record, "error": type(error.__context__).__name__}
    if exit_code is None:
        return {**failure_record, "error": "TimeoutExpired"}
    output_digests = {key: "sha256:" + hasher.hexdigest() for key, hasher in hashers.items()}
    return {**record, "exit_code": exit_code, **output_digests}


def _build_sandbox_policy(session: EpisodeSession) -> bubblewrap.SandboxPolicy | None:
    """Return a policy for a replay, whose commands are untrusted. A live run has no sandbox."""
    if not (session.is_replay and session.options.sandbox) or bubblewrap.get_unavailable_reason():
        return None
    work_directory = str(session.workspace.root)
    readable_paths = (
        *toolchain.find_toolchain_paths(os.environ, [sys.executable]),
        *session.options.readable_paths,
    )
    return bubblewrap.SandboxPolicy(
        readable_paths, writable_mounts=((work_directory, work_directory),), network=True
    )
