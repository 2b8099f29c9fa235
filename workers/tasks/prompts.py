"""Build the prompts for a task, a correction and a retry.

The prefixes of correction and retry prompts are a stored format: `is_generated_prompt` uses them
to distinguish those prompts from the user's replies.
"""

from collections.abc import Sequence
from pathlib import Path

from travis.mailbox.records import BaseFailure, Dispatch, GateFindings, Prompt, Task, Worker
from travis.workers.tasks.baseline_failures import format_base_failure
from travis.workers.tasks.claims import format_claim_instructions
from travis.workers.tasks.path_ownership import format_ownership

RESUME_PROMPT = (
    "You were interrupted. The workspace is as you left it, but commands that were running "
    "have ended, and a tool call with no result may or may not have taken effect. "
    "Check the current state, then continue."
)
_CORRECTION_PREFIX = "Your work was not accepted."
_RETRY_PREFIX = "You were stopped:"
_TEST_REQUEST_PREFIX = "The checks pass, but they also pass without your change."
_TEST_REQUEST = (
    f"{_TEST_REQUEST_PREFIX} Add a test that the checks run, that fails without your change and "
    "passes with it. If no test applies, report the reason. Then finish again."
)
_SANDBOX_NOTICES = {
    "guarded": (
        "Your commands run in a sandbox with network access. You can write only to the workspace, "
        "/tmp and package caches. You cannot read credentials, push, or use sudo or Docker."
    ),
    "strict": (
        "Your commands run in a sandbox with network access. You can read only the project and "
        "installed tools, and write only to the workspace, /tmp and an empty home directory. You "
        "cannot read credentials, push, or use sudo or Docker."
    ),
}


def format_section(title: str, items: Sequence[str]) -> str:
    return "\n".join([f"{title}:", *(f"- {item}" for item in items)]) if items else ""


def join_paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _format_withheld_notice(withheld_names: Sequence[str]) -> str:
    if not withheld_names:
        return ""
    return (
        "These environment variables hold credentials, and are withheld from you and from the "
        f"checks: {', '.join(withheld_names)}. If the task needs one, say so; do not search for it."
    )


def format_install_notice(commands: Sequence[str], errors: Sequence[str]) -> str:
    """Return the paragraphs on the install `commands` that succeeded, and on those that failed."""
    return join_paragraphs(
        format_section("The project's dependencies are already installed, by", commands),
        "To add one, use the package manager, so that the manifest and the lockfile both list it."
        if commands
        else "",
        format_section("These dependencies could not be installed", errors),
    )


def format_task_prompt(
    task: Task,
    worker: Worker,
    report_instructions: str,
    withheld_names: Sequence[str],
    *,
    setup_notice: str = "",
    sandbox_level: str | None = None,
    has_report_tool: bool,
    baseline_path: Path | None,
) -> str:
    """Return the first prompt. `baseline_path` is the file that will list the base's failures."""
    definition = task.definition
    return join_paragraphs(
        definition.objective,
        format_section("It is done when", definition.acceptance_criteria),
        format_section(
            "These checks will be run on a clean checkout of your work", definition.checks
        ),
        f"If any of them already fails without your change, {baseline_path} will list it."
        if definition.checks and baseline_path and task.launch
        else "",
        format_claim_instructions(has_report_tool)
        if definition.checks or definition.reviewer
        else "",
        format_ownership(definition.ownership),
        "Make no commit." if definition.commit_policy == "no_commit" else "",
        "This is the user's own checkout: leave their changes and their branch alone."
        if worker.launch.workspace_mode == "current"
        else "",
        setup_notice,
        _SANDBOX_NOTICES[sandbox_level] if sandbox_level and task.launch else "",
        _format_withheld_notice(withheld_names),
        report_instructions,
    )


def format_prompt(prompt: Prompt) -> str:
    return join_paragraphs(
        prompt.prompt,
        format_section("Context", prompt.context),
        format_section("Verify", prompt.required_verification),
    )


def format_dispatch_prompt(task: Task, dispatch: Dispatch) -> str:
    id_suffix = f"({dispatch.id}, round {dispatch.round} of {task.id} in {task.run_id})"
    # In a script-driven run the worker may report from its shell, which requires these ids.
    return join_paragraphs(format_prompt(dispatch.prompt), "" if task.launch else id_suffix)


def format_baseline_notice(failures: Sequence[BaseFailure]) -> str:
    return join_paragraphs(
        format_section(
            "These checks already fail on the base, before your change",
            list(map(format_base_failure, failures)),
        ),
        "Fix those that are part of your task, and report the others as out of scope.",
    )


def build_correction_prompt(findings: GateFindings) -> Prompt:
    """Return the prompt that sends `findings` back. It has nothing of `findings.hidden_checks`."""
    if findings.status == "unproven":
        return Prompt(prompt=_TEST_REQUEST)
    failed_checks = [check for check in findings.checks if not check.passed]
    review_failures = [note for note in findings.review_notes or () if note.test]
    advice = []
    if findings.lacks_ignored_files:
        advice.append("Files that git ignores are not in that checkout.")
    failed_commands = {check.command for check in failed_checks}
    if old_failures := [
        failure for failure in findings.base_failures or () if failure.command in failed_commands
    ]:
        descriptions = "; ".join(map(format_base_failure, old_failures))
        advice.append(
            f"This failed before your change too: {descriptions}. "
            "If a failure is outside your task, report it as out of scope."
        )
    if review_failures:
        advice.append(
            "The reviewer's tests will be run again. If one contradicts the request, report that."
        )
    return Prompt(
        prompt=join_paragraphs(
            f"{_CORRECTION_PREFIX} {findings.reason}",
            *(f"$ {check.command}\n{check.output.strip()}" for check in failed_checks),
            *(
                f"{note.text}\n{note.test} fails: {note.output}\n"
                f"The reviewer's {note.test_file}:\n{note.test_source}"
                for note in review_failures
            ),
            " ".join([*advice, "Fix the cause, then finish again."]),
        )
    )


def build_retry_prompt(findings: GateFindings) -> Prompt:
    if findings.status in ("failed", "cancelled"):
        return Prompt(prompt=f"{_RETRY_PREFIX} {findings.reason} Now carry on with the task.")
    return build_correction_prompt(findings)


def is_generated_prompt(text: str, findings: GateFindings) -> bool:
    """Return whether `text` is a correction or a retry prompt for `findings`."""
    prefixes = (f"{_CORRECTION_PREFIX} {findings.reason}", f"{_RETRY_PREFIX} {findings.reason}")
    return text.startswith((*prefixes, _TEST_REQUEST_PREFIX))
