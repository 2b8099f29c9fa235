"""The `eval` worker type. Its prompt is a `BatchSpec` as JSON."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import trio

from travis.actors.providers.auth.environment import load_model_variables
from travis.actors.providers.catalog.registry import load_providers
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import remove_tree
from travis.json_depth import check_json_depth
from travis.mailbox.records import Budget, LaunchConfig, Packet
from travis.paths import ensure_private_directory, get_agent_directory
from travis.settings import Project, load_project
from travis.supervisor.sandbox.workspace import WorkspaceSandbox
from travis.traaviis.batches.planner import validate_output_directory
from travis.traaviis.batches.result_store import STORE_DIRECTORY
from travis.traaviis.batches.spec import BatchSpec, list_inherited_variables
from travis.traaviis.storage.temp_directories import require_empty_directory
from travis.workers.credentials import append_withheld_hint
from travis.workers.runners.base import Runner
from travis.workers.runners.context import WorkerContext
from travis.workers.runners.job import JobRunner
from travis.workers.runners.job_messages import EvalRequest

_MODEL_CONFIGURATION_FILES = ("auth.json", "models.json", "settings.json", "trust.json")


def validate_launch(
    launch: LaunchConfig, project: Project, budget: Budget, warn: Callable[[str], object]
) -> None:
    """Accept any launch: the batch names its own models, and an earlier task may make its input."""


@contextmanager
def open_runner(context: WorkerContext) -> Iterator[Runner]:
    yield _EvalJobRunner(context)


class _EvalJobRunner(JobRunner):
    async def run_job(self, prompts: Sequence[str]) -> Packet:
        context = self.context
        batch_spec = await trio.to_thread.run_sync(_parse_batch_spec, prompts)
        _reject_withheld_variables(batch_spec, context.withheld_names)
        output_directory = Path(str(batch_spec.output))
        is_new_output = not output_directory.exists()
        try:
            sandbox, variables = await trio.to_thread.run_sync(self._prepare_job, batch_spec)
            request = EvalRequest(msgspec.json.encode(batch_spec).decode())
            return await self.run_job_process(request, sandbox, variables)
        finally:
            if is_new_output and not (output_directory / "episodes").exists():
                remove_tree(output_directory)  # the batch was rejected before it started

    def _prepare_job(self, batch_spec: BatchSpec) -> tuple[WorkspaceSandbox | None, dict[str, str]]:
        """Create the output directory. Return the job's sandbox and its model variables."""
        output_directory, agent_directory = Path(str(batch_spec.output)), get_agent_directory()
        if not (output_directory / STORE_DIRECTORY).is_dir():
            require_empty_directory(output_directory)  # the job must not write other files
        output_directory.mkdir(parents=True, exist_ok=True)
        agent_specs = [*candidate.agent_specs for candidate in batch_spec.candidates]
        input_paths, variables = list(map(Path, batch_spec.packages)), {}
        if not all(agent_spec.argv for agent_spec in agent_specs):
            input_paths += [agent_directory / name for name in _MODEL_CONFIGURATION_FILES]
            providers = load_providers().values()
            variables = load_model_variables(load_project(Path.cwd()), None, providers, ignore)
        argv = [*batch_spec.settings.show, batch_spec.settings.home or ""]
        argv += [*agent_spec.argv for agent_spec in agent_specs]
        output_paths = [output_directory, ensure_private_directory(agent_directory / "trvs-setups")]
        return self.build_sandbox(output_paths, input_paths, argv), variables


def _reject_withheld_variables(batch_spec: BatchSpec, withheld_names: Sequence[str]) -> None:
    """A model may have written `batch_spec`, so naming a credential there does not pass it on."""
    if names := [name for name in list_inherited_variables(batch_spec) if name in withheld_names]:
        message = "The `env` of the eval task names a variable that the worker does not have."
        raise TravisError(ErrorCode.NEEDS_PERSON, append_withheld_hint(message, names))


def _parse_batch_spec(prompts: Sequence[str]) -> BatchSpec:
    text = next((text for text in prompts if text.lstrip().startswith("{")), prompts[0])
    try:
        batch_spec = msgspec.json.decode(check_json_depth(text), type=BatchSpec)
    except (msgspec.DecodeError, RecursionError) as error:
        example = '{"packages": [...], "candidates": [...], "output": "results"}'
        message = f"The prompt of an eval task must be JSON such as {example}: {error}."
        raise TravisError(ErrorCode.USAGE, message) from None
    validate_output_directory(batch_spec, required=True)
    return batch_spec
