"""The state of `trvs repl`: a working copy of a task's subject to edit and score repeatedly."""

import os
import re
from codecs import BOM_UTF8
from pathlib import Path

import trio

from travis.files import remove_tree
from travis.redact import Redactor
from travis.supervisor.process import OutputSink
from travis.traaviis.authoring.fix_validation import run_tests_with_patch
from travis.traaviis.execution import patches
from travis.traaviis.execution.command_runner import CommandSpec, execute_command
from travis.traaviis.execution.working_copy import WorkingCopy
from travis.traaviis.kernel import Episode, get_profile
from travis.traaviis.pack import pack
from travis.traaviis.profiles.strict.agent import capture_patch
from travis.traaviis.profiles.strict.setup_cache import (
    SetupResult,
    create_command_sandbox,
    ensure_setup,
)
from travis.traaviis.profiles.strict.task_config import parse_task_config
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring import finding_verifier
from travis.traaviis.scoring.submissions import SubmittedCandidate, score_candidate
from travis.traaviis.sessions import EpisodeOptions, EpisodeSession, open_session
from travis.traaviis.storage.canonical_json import Document, get_field, read_document
from travis.traaviis.tasks import Task, open_task
from travis.traaviis.verification.runners.evaluation import TestRun


class ReplSession:
    """`source` is an environment or a package. Only `scratch_directory` is written to."""

    def __init__(
        self, source: Path, task_name: str | None, scratch_directory: Path, options: EpisodeOptions
    ) -> None:
        self.source, self._task_name, self._scratch_directory = source, task_name, scratch_directory
        self._options = options._replace(
            hidden_paths=(*options.hidden_paths, str(source.absolute()))
        )
        self.is_source_environment = os.path.lexists(source / "env.json")
        self.result_file = scratch_directory / "result.json"
        self.task = self._load_task()
        self._create_workspace()

    def _load_task(self) -> Task:
        if not self.is_source_environment:
            return open_task(self.source, self._task_name)
        package = self._scratch_directory / f"package-{os.urandom(4).hex()}"
        pack(self.source, package)
        return open_task(package, self._task_name)

    def _create_workspace(self) -> None:
        self.workspace = WorkingCopy(
            self._scratch_directory / "work", self.task.subject, self.task.is_strict
        )
        self._setup_result = SetupResult()
        self.workspace.reset()
        patches.make_checkout(self.workspace.root, ())

    def _create_episode_session(self) -> EpisodeSession:
        return EpisodeSession(
            self.task, self._options, self._scratch_directory, self.workspace, {}, False, Redactor()
        )

    def refresh(self) -> bool:
        """Reload the environment, keeping the edits. Return whether the task changed."""
        if not self.is_source_environment:
            return False
        old_task, new_task = self.task, self._load_task()
        if new_task.id == old_task.id:
            remove_tree(new_task.origin)
            return False
        patch, has_subject_changed = self.get_patch(), new_task.snapshot != old_task.snapshot
        if has_subject_changed and patch and not self._can_apply_patch(patch, new_task):
            remove_tree(new_task.origin)
            message = "The subject has changed, and your edits no longer apply. Use reset."
            raise Refusal(RefusalCode.PATCH_CONFLICT, message)
        self.task, self.workspace.content = new_task, new_task.subject
        if has_subject_changed:
            self._create_workspace()
            if patch:
                self.apply_patch(patch)
        remove_tree(old_task.origin)
        return True

    def _can_apply_patch(self, patch: bytes, task: Task) -> bool:
        probe_workspace = WorkingCopy(
            self._scratch_directory / "probe", task.subject, task.is_strict
        )
        probe_workspace.reset()
        return patches.apply_patch(probe_workspace, patch, self._scratch_directory)

    def reset(self) -> None:
        self._create_workspace()
        remove_tree(self.result_file)

    def get_patch(self) -> bytes | None:
        return capture_patch(self._create_episode_session(), self._setup_result)[0]

    def apply_patch(self, patch: bytes) -> None:
        # An editor may have converted the patch's line endings, or trimmed the final newline.
        patch = patch.removeprefix(BOM_UTF8).removesuffix(b"\n") + b"\n"
        variants = [patch.replace(b"\r\n", b"\n")] if re.match(rb".*\r\n", patch) else []
        error_messages: list[str] = []
        for variant in (*variants, patch):
            if patches.apply_patch(
                self.workspace, variant, self._scratch_directory, error_messages.append
            ):
                return
        raise Refusal(
            RefusalCode.PATCH_CONFLICT, "The patch does not apply here.", cause=error_messages[0]
        )

    def _read_finding(self) -> Document:
        if not (self.result_file.exists() and finding_verifier.is_finding_scored(self.task)):
            return {}
        result = read_document(
            self._scratch_directory, self.result_file.name, RefusalCode.RESULT_MALFORMED
        )
        return get_field(result, "finding", dict, RefusalCode.RESULT_MALFORMED)

    async def run_command(self, command_line: str, output: OutputSink) -> int | None:
        """Run `command_line` in the working copy, with the agent's sandbox and variables."""
        argv = ["/bin/sh", "-c", command_line]
        if not self.task.is_strict:
            work_directory = str(self.workspace.root)
            return await execute_command(
                CommandSpec(argv, work_directory, dict(os.environ), {}, None), output
            )
        session, policy = (
            self._create_episode_session(),
            parse_task_config(self.task.document).agent_run_policy,
        )
        self._setup_result = await ensure_setup(session)
        sandbox = await trio.to_thread.run_sync(create_command_sandbox, session, self._setup_result)
        command = sandbox.build_command(
            argv,
            policy.network,
            policy.timeout_seconds,
            package_env=policy.environment,
            variables={},
        )
        return await execute_command(command, output)

    async def run_tests(self) -> TestRun:
        """Run the tests as grading does, even if there are no edits."""
        test_plan = parse_task_config(self.task.document).test_plan if self.task.is_strict else None
        if test_plan is None:
            raise Refusal(
                RefusalCode.TESTS_CANNOT_RUN, "This task has no strict test plan. Use score."
            )
        get_profile(self.task).validate_task(self.task, self._options)
        async with open_session(self.task, self._options) as session:
            return await run_tests_with_patch(session, test_plan, self.get_patch())

    async def score(self) -> Episode:
        candidate = SubmittedCandidate(self._read_finding(), self.get_patch())
        return await score_candidate(self.task, candidate, self._options)
