"""The commands of `trvs repl`. Each method's docstring is its line in `help`."""

import os
import shlex
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import write_atomically
from travis.paths import ensure_private_directory, get_agent_directory
from travis.supervisor.process import TailBuffer
from travis.text import format_count
from travis.traaviis.authoring.repl_session import ReplSession
from travis.traaviis.episodes import save_episode
from travis.traaviis.execution.command_runner import MAX_LOG_BYTES
from travis.traaviis.kernel import Episode, get_profile
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring import finding_verifier, rewards
from travis.traaviis.storage.safe_paths import normalize_safe_path, read_member
from travis.ui.cli.output import print_stderr, print_stdout
from travis.ui.trvs.shared.output import print_table, summarize_value

_OUTPUT_TAIL_LINES = 30


class ReplInterpreter:
    def __init__(self, session: ReplSession) -> None:
        self.session = session
        self._last_episode: Episode | None = None
        self._test_output = ""
        self._saved_patch: bytes | None = None
        self.commands: dict[str, Callable[[str], None]] = {
            name.removeprefix("do_").replace("_", "-"): getattr(self, name)
            for name in vars(ReplInterpreter)
            if name.startswith("do_")
        }

    def execute_line(self, line: str) -> None:
        if not line or line.startswith("#"):
            return
        name, *arguments = (f"run {line[1:]}" if line.startswith("!") else line).split(maxsplit=1)
        if name not in self.commands or "\0" in line:
            raise TravisError(ErrorCode.USAGE, f"{name!r} is not a command. Type help.")
        self.commands[name]("".join(arguments))

    def save_edits(self) -> None:
        """Write any unsaved edits to a patch file, before the working copy is deleted."""
        if (patch := self.session.get_patch()) and patch != self._saved_patch:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.patch"
            write_atomically(
                file := ensure_private_directory(get_agent_directory() / "trvs-edits") / name, patch
            )
            self._saved_patch = patch
            print_stderr(f"Your edits are kept in {file}")

    def do_task(self, _: str) -> None:
        """task: Show the prompt, the signals and where the working copy is"""
        self._reload_task()
        task = self.session.task
        print_stdout(get_profile(task).build_prompt(task))
        hidden_paths = list(task.hidden_tests.digests) if task.hidden_tests else []
        print_table(
            [
                ("signals", ", ".join(map(self._format_signal, task.signals))),
                ("hidden", summarize_value(hidden_paths) or "none"),
                ("copy", self.session.workspace.root),
            ]
        )

    def do_run(self, line: str) -> None:
        """run CMD, !CMD: Run a shell command in the copy, in the agent's sandbox"""
        output = TailBuffer(MAX_LOG_BYTES)
        try:
            exit_code = trio.run(self.session.run_command, line, output)
        finally:
            if output.total_bytes:
                print_stdout(output.get_text().removesuffix("\n"))
        if exit_code != 0:
            print_stdout(f"The command {_format_exit_status(exit_code)}.")

    def do_edit(self, path: str) -> None:
        """edit PATH: Open a file of the copy in $VISUAL or $EDITOR"""
        _open_in_editor(_resolve_inside(self.session.workspace.root, path))

    def do_edit_env(self, path: str) -> None:
        """edit-env [PATH]: Open a file of the environment itself; by default task.json"""
        if not self.session.is_source_environment:
            raise TravisError(
                ErrorCode.USAGE, "A package cannot be edited. Open its source environment instead."
            )
        _open_in_editor(_resolve_inside(self.session.source, path or "task.json"))
        self._reload_task()

    def do_finding(self, _: str) -> None:
        """finding: Edit the finding, for a task that scores one"""
        if not (file := self.session.result_file).exists():
            file.write_text(finding_verifier.FINDING_FORMAT + "\n")
        _open_in_editor(file)

    def do_apply(self, path: str) -> None:
        """apply FILE: Apply a patch to the copy"""
        file = _parse_user_path(path).resolve()
        was_unmodified = self.session.get_patch() is None
        self.session.apply_patch(read_member(file.parent, file.name, RefusalCode.PATCH_MISSING))
        if was_unmodified:
            self._saved_patch = self.session.get_patch()

    def do_diff(self, path: str) -> None:
        """diff [FILE]: Show your edits as a patch, or write them to a new file"""
        if (patch := self.session.get_patch()) is None:
            print_stdout("Nothing has changed.")
        elif path:
            with _parse_user_path(path).open("xb") as file:
                file.write(patch)
            self._saved_patch = patch
        else:
            print_stdout(patch.decode(errors="replace").removesuffix("\n"))

    def do_reset(self, _: str) -> None:
        """reset: Discard your edits and the finding"""
        self.session.reset()

    def do_test(self, _: str) -> None:
        """test: Run the tests, hidden ones too, even with no edits, and list those that fail"""
        self._reload_task()
        test_run = trio.run(self.session.run_tests)
        self._test_output, outcomes = test_run.output, test_run.outcomes or {}
        required_tests = set(self.session.task.document["test_plan"].get("must_pass", ()))
        for name in (name for name, outcome in outcomes.items() if outcome == "failed"):
            print_stdout(f"failed  {name}" + (" (required)" if name in required_tests else ""))
        if not outcomes:
            self._print_output_tail()
        totals = "".join(
            f", {count:,} {outcome}" for outcome, count in Counter(outcomes.values()).items()
        )
        print_stdout(f"The tests {_format_exit_status(test_run.exit_code)}{totals}.")

    def do_score(self, _: str) -> None:
        """score: Score your edits as an agent's would be"""
        self._reload_task()
        episode = self._last_episode = trio.run(self.session.score)
        self._test_output = b"".join(episode.logs.values()).decode(errors="replace")
        reward, status = episode.receipt["reward"], episode.receipt["status"]
        print_stdout(f"reward {'none' if reward is None else format(reward, 'g')} ({status})")
        for name, evidence in episode.evidence.items():
            reason = evidence["detail"].get("reason")
            line = f"  {self._format_signal(name)}: {evidence['state']}"
            print_stdout(f"{line}: {reason}" if reason else line)

    def do_why(self, _: str) -> None:
        """why: Show the evidence for the last score, and the end of the tests' output"""
        task, receipt, submission, evidence, _logs = self._require_episode()
        for name, item in evidence.items():
            print_stdout(f"{self._format_signal(name)}: {item['state']}")
            for key, value in item["detail"].items():
                if value not in ([], {}):
                    print_stdout(
                        f"  {key.replace('undone', 'set aside')}: {summarize_value(value)}"
                    )
            if (
                name in finding_verifier.FINDING_SIGNALS
                and item["state"] == "fail"
                and not task.is_strict
                and submission
            ):
                reason = finding_verifier.get_failure_reason(
                    submission.finding, task.subject, name, False
                )
                print_stdout(f"  {reason}")
        for reward_limit in task.reward.get("caps") or ():
            signal, state = reward_limit["when"].get("signal"), reward_limit["when"].get("state")
            if receipt["verification"].get(signal) == state:
                print_stdout(
                    f"The reward is at most {reward_limit['reward_max']}, as {signal} is {state}."
                )
        if submission and submission.violations:
            print_stdout(f"These are not writable: {summarize_value(list(submission.violations))}")
        self._print_output_tail()

    def do_log(self, _: str) -> None:
        """log: Show the last test run's output"""
        print_stdout(self._test_output.removesuffix("\n") or "No tests have run.")

    def do_save(self, path: str) -> None:
        """save DIR: Save the last score as an episode"""
        episode = self._require_episode()
        if episode.task is not self.session.task:
            raise TravisError(
                ErrorCode.USAGE,
                "The environment has changed since the last score. Type score again.",
            )
        print_stdout(f"Saved in {save_episode(episode, _parse_user_path(path))}")
        if episode.submission:
            self._saved_patch = episode.submission.patch

    def do_help(self, _: str) -> None:
        """help: List the commands"""
        lines = [str(command.__doc__) for command in self.commands.values()]
        print_table(line.split(": ", 1) for line in (*lines, "quit: Exit"))

    def _reload_task(self) -> None:
        if self.session.refresh():
            print_stdout(
                f"The environment has changed. Its task is now {self.session.task.id[:17]}."
            )

    def _require_episode(self) -> Episode:
        if self._last_episode is None:
            raise TravisError(ErrorCode.USAGE, "Nothing has been scored yet. Type score.")
        return self._last_episode

    def _format_signal(self, signal: str) -> str:
        weight = (
            rewards.get_weighted_signals(self.session.task.reward).get(signal, {}).get("weight", 0)
        )
        return f"{signal} (worth {weight:g})"

    def _print_output_tail(self) -> None:
        if lines := self._test_output.splitlines()[-_OUTPUT_TAIL_LINES:]:
            print_stdout(
                "\n  ".join([f"The last {format_count(len(lines), 'line')} of output:", *lines])
            )


def _format_exit_status(exit_code: int | None) -> str:
    return "exceeded a limit" if exit_code is None else f"exited with {exit_code}"


def _unquote_path(text: str) -> str:
    """Return `text` as one path, without any surrounding quotation marks."""
    if not text:
        raise TravisError(ErrorCode.USAGE, "The command requires a path.")
    return text[1:-1] if text[0] == text[-1] and text[0] in "'\"" else text


def _parse_user_path(text: str) -> Path:
    return Path(os.path.expanduser(_unquote_path(text)))


def _resolve_inside(root_directory: Path, text: str) -> Path:
    if (path := normalize_safe_path(_unquote_path(text))) is None:
        raise TravisError(ErrorCode.USAGE, f"{text!r} is not a path inside {root_directory}.")
    return root_directory / path


def _open_in_editor(file: Path) -> None:
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    file.parent.mkdir(parents=True, exist_ok=True)
    if exit_code := subprocess.call(f"{editor} {shlex.quote(str(file.absolute()))}", shell=True):
        raise TravisError(ErrorCode.USAGE, f"The editor, {editor}, exited with {exit_code}.")
