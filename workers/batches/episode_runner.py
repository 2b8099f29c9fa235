"""Run one attempt at an episode, with a single agent or a race. Every executor uses this."""

import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError, unwrap_exception_group
from travis.mailbox.records import BudgetUsage
from travis.traaviis.batches.classification import (
    build_episode_result,
    classify_error_source,
    is_solved,
)
from travis.traaviis.batches.episode_archives import build_episode_archive
from travis.traaviis.batches.result_store import EpisodeResult
from travis.traaviis.batches.spec import AgentSpec, BatchSpec, Candidate, EpisodeSettings
from travis.traaviis.execution.command_runner import parse_env_options
from travis.traaviis.kernel import Episode, run_episode, score
from travis.traaviis.profiles.strict.setup_cache import copy_home
from travis.traaviis.sessions import EpisodeOptions, open_session
from travis.traaviis.storage.canonical_json import Document, omit_keys
from travis.traaviis.storage.file_trees import write_file
from travis.traaviis.tasks import Task
from travis.workers.batches.fingerprint import describe_agent_spec
from travis.workers.batches.usage_parser import UsageParser
lazy from travis.workers.batches.agent_command import build_agent_command

# Codes that reject an agent's output. Any other error is attributed to the machine.
_CANDIDATE_ERROR_PREFIXES = ("RESULT_", "PATCH_", "CANONICAL_")
_BUDGET_POLL_INTERVAL_SECONDS = 0.1
# Many agents report usage just before they exit, and their finished work should still be scored.
_OVER_BUDGET_GRACE_SECONDS = 1


class PreparedAgent(NamedTuple):
    """An `AgentSpec` resolved to a command and options on this machine."""

    name: str
    argv: Sequence[str]
    options: EpisodeOptions


class EpisodeOutcome(msgspec.Struct, frozen=True):
    result: EpisodeResult
    receipt: Document | None = None
    archive: bytes | None = None


def prepare_candidate_agents(
    candidate: Candidate,
    settings: EpisodeSettings,
    base_options: EpisodeOptions,
    homes_directory: Path,
) -> list[PreparedAgent]:
    """Return the agents of `candidate`. `homes_directory` must be private and outlive them."""
    for path in filter(None, (*settings.show, settings.home)):
        if not os.path.exists(path):
            raise TravisError(
                ErrorCode.USAGE, f"The --show or --home path {path} does not exist on this machine."
            )
    options = base_options._replace(
        platform=settings.platform,
        toolchain=settings.toolchain,
        sandbox=settings.sandbox,
        readable_paths=settings.show,
        home=Path(settings.home) if settings.home else None,
    )
    return [
        _prepare_agent(
            agent_spec, settings, options, homes_directory / f"{candidate.candidate_key}--{index}"
        )
        for index, agent_spec in enumerate(candidate.agent_specs)
    ]


def prepare_local_agents(
    batch_spec: BatchSpec,
    output_directory: Path,
    homes_directory: Path,
    base_options: EpisodeOptions,
) -> dict[str, list[PreparedAgent]]:
    """Return the agents by candidate key, with the packages and `output_directory` hidden."""
    hidden_paths = (str(output_directory), *map(os.path.abspath, batch_spec.packages))
    options = base_options._replace(hidden_paths=hidden_paths, baseline_cache={})
    return {
        candidate.candidate_key: prepare_candidate_agents(
            candidate, batch_spec.settings, options, homes_directory
        )
        for candidate in batch_spec.candidates
    }


def _prepare_agent(
    agent_spec: AgentSpec, settings: EpisodeSettings, options: EpisodeOptions, home_directory: Path
) -> PreparedAgent:
    variables = parse_env_options([*settings.env, *agent_spec.env])
    if agent_spec.argv:
        return PreparedAgent(
            describe_agent_spec(agent_spec),
            agent_spec.argv,
            options._replace(agent_variables=variables),
        )
    agent_command = build_agent_command(agent_spec)
    if agent_command.models_json:
        if options.home:
            copy_home(options.home, home_directory, options.hidden_paths)
        (models_path := home_directory / ".travis234/agent/models.json").unlink(missing_ok=True)
        write_file(models_path, [agent_command.models_json])
        options = options._replace(home=home_directory)
    return PreparedAgent(
        describe_agent_spec(agent_spec),
        agent_command.argv,
        options._replace(agent_variables=agent_command.variables | variables),
    )


async def run_candidate_episode(
    task: Task,
    prepared_agents: Sequence[PreparedAgent],
    should_stop: Callable[[BudgetUsage], bool] | None = None,
) -> EpisodeOutcome:
    """Run `prepared_agents` on `task`, as a race if there are several, and return the outcome.

    When `should_stop(usage)` is true, running agents are cancelled and the status is `not_run`.
    """
    start_time, stopped = trio.current_time(), False

    def get_total_spend() -> BudgetUsage:
        return sum(
            (usage_parser.spend for usage_parser in usage_parsers),
            BudgetUsage(seconds=trio.current_time() - start_time),
        )

    async def watch_budget(should_stop: Callable[[BudgetUsage], bool]) -> None:
        nonlocal stopped
        while not should_stop(get_total_spend()):
            await trio.sleep(_BUDGET_POLL_INTERVAL_SECONDS)
        await trio.sleep(_OVER_BUDGET_GRACE_SECONDS)
        if stopped := any(usage_parser.is_agent_running for usage_parser in usage_parsers):
            nursery.cancel_scope.cancel()

    async def run_attempt(index: int, attempt_task: Task) -> Episode:
        prepared_agent, usage_parser = prepared_agents[index], usage_parsers[index]
        try:
            episode = await run_episode(
                attempt_task,
                prepared_agent.argv,
                prepared_agent.options,
                usage_parser.output_sink,
                usage_parser.mark_agent_exited,
            )
        finally:
            usage_parser.mark_agent_exited()
        usage_parser.exited_successfully = bool(
            episode.submission and episode.submission.exit_code == 0
        )
        return episode

    usage_parsers = [UsageParser(prepared_agent.argv) for prepared_agent in prepared_agents]
    result, episode, winner = EpisodeResult(reason="the budget ran out while it ran"), None, None
    try:
        async with trio.open_nursery() as nursery:
            if should_stop:
                nursery.start_soon(watch_budget, should_stop)
            if len(prepared_agents) == 1:
                episode = await run_attempt(0, task)
            else:
                episode, winner = await _run_race(task, prepared_agents, run_attempt)
            result = build_episode_result(episode)
            nursery.cancel_scope.cancel()
    except* (TravisError, OSError) as error_group:
        result = make_error_result(unwrap_exception_group(error_group))
    for usage_parser in usage_parsers:
        usage_parser.finalize(agent_ran=episode is not None or stopped)
    unmetered = any(
        usage_parser.exited_successfully and not usage_parser.spend.cost_known
        for usage_parser in usage_parsers
    )
    result = msgspec.structs.replace(
        result, spend=get_total_spend(), unmetered=unmetered, winner=winner
    )
    if episode is None:
        return EpisodeOutcome(result)
    return EpisodeOutcome(
        result, episode.receipt, build_episode_archive(episode) if episode.submission else None
    )


def make_error_result(error: BaseException) -> EpisodeResult:
    code = error.code if isinstance(error, TravisError) else type(error).__name__
    output_tail = str(getattr(error, "detail", {}).get("output", "")).strip().splitlines()[-5:]
    return EpisodeResult(
        status="error",
        reason="\n".join([f"[{code}] {error}", *output_tail]),
        blame="candidate" if code.startswith(_CANDIDATE_ERROR_PREFIXES) else "machine",
    )


async def _run_race(
    task: Task,
    prepared_agents: Sequence[PreparedAgent],
    run_attempt: Callable[[int, Task], Awaitable[Episode]],
) -> tuple[Episode, str]:
    """Return (episode, winner's name). The first agent to pass the visible tests wins.

    Only the winner is scored on the hidden tests: selecting by them would measure an oracle.
    """
    visible_task = _strip_hidden_tests(task)
    finished_episodes: list[tuple[int, Episode]] = []

    async def run_race_agent(index: int, cancel_race: Callable[[], None]) -> None:
        episode = await run_attempt(index, visible_task)
        finished_episodes.append((index, episode))
        if is_solved(episode):
            cancel_race()

    async with trio.open_nursery() as nursery:
        for index in range(len(prepared_agents)):
            nursery.start_soon(run_race_agent, index, nursery.cancel_scope.cancel)
    index, episode = max(finished_episodes, key=lambda entry: _rank_episode(entry[1]))
    if episode.submission and visible_task is not task:
        async with open_session(task, prepared_agents[index].options) as session:
            episode = await score(session, episode.submission)
    return episode, f"{index + 1}: {prepared_agents[index].name}"


def _rank_episode(episode: Episode) -> tuple[object, ...]:
    # If no agent solved the task, an infrastructure error ranks first, so the race is retried.
    has_infrastructure_error = classify_error_source(episode) in ("provider", "machine")
    has_submitted_patch = (
        episode.submission and episode.submission.patch and episode.submission.exit_code == 0
    )
    return (
        is_solved(episode),
        has_infrastructure_error,
        episode.receipt["reward"] or 0,
        bool(has_submitted_patch),
    )


def _strip_hidden_tests(task: Task) -> Task:
    if task.hidden_tests is None:
        return task
    hidden_keys = ("hidden", "must_pass", "must_print", "removed", "baseline")
    test_plan = omit_keys(task.document["test_plan"], *hidden_keys)
    return task._replace(document={**task.document, "test_plan": test_plan}, hidden_tests=None)
