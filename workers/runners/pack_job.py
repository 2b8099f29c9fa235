"""The `pack` worker type. Its prompt is `ENV DIR`, as `trvs pack` takes them."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import trio
from msgspec.structs import replace

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import Budget, LaunchConfig, Packet
from travis.settings import Project
from travis.traaviis.bundles import verify_bundle
from travis.traaviis.refusal import Refusal
from travis.traaviis.storage.temp_directories import (
    create_scratch_directory,
    require_empty_directory,
    stage_directory,
)
from travis.workers.runners.base import Runner
from travis.workers.runners.context import WorkerContext
from travis.workers.runners.job import JobRunner
from travis.workers.runners.job_messages import PackRequest, truncate_packet_items


def validate_launch(
    launch: LaunchConfig, project: Project, budget: Budget, warn: Callable[[str], object]
) -> None:
    """Accept any launch: packing needs no model, and an earlier task may make its input."""


@contextmanager
def open_runner(context: WorkerContext) -> Iterator[Runner]:
    yield _PackJobRunner(context)


class _PackJobRunner(JobRunner):
    async def run_job(self, prompts: Sequence[str]) -> Packet:
        source, destination = _parse_directories(prompts)
        self.context.log_activity("status", f"Packing {source} into {destination}")
        # An earlier generation of this worker may have died between packing and reporting.
        existing_id = await trio.to_thread.run_sync(_find_bundle_id, destination)
        if existing_id is None:
            require_empty_directory(destination)
        # The job can write only this directory, and the worker moves its result into place.
        with create_scratch_directory(destination.resolve().parent) as scratch_directory:
            sandbox = await trio.to_thread.run_sync(
                self.build_sandbox, [scratch_directory], [source]
            )
            package_directory = scratch_directory / "package"
            request = PackRequest(str(source), str(package_directory))
            packet = await self.run_job_process(request, sandbox, {})
            if packet.outcome == "failed":
                return packet
            if existing_id not in packet.evidence:
                with stage_directory(destination) as staging_directory:
                    package_directory.rename(staging_directory)
        return replace(packet, artifacts=truncate_packet_items([str(destination.absolute())]))


def _parse_directories(prompts: Sequence[str]) -> tuple[Path, Path]:
    pairs = []
    for prompt in prompts:
        with suppress(ValueError):
            args = shlex.split(prompt.strip().removeprefix("trvs pack "))
            source, destination = map(os.path.expanduser, args)
            pairs.append((Path(source), Path(destination)))
    if not pairs:
        raise TravisError(
            ErrorCode.USAGE,
            'The prompt of a pack task must be two directories, such as "my-env my-package".',
        )
    return next((pair for pair in pairs if os.path.isdir(pair[0])), pairs[0])


def _find_bundle_id(directory: Path) -> str | None:
    """Return the id of the valid package in `directory`, or None if there is none."""
    with suppress(Refusal):
        return str(verify_bundle(directory)["bundle_id"])
    return None
