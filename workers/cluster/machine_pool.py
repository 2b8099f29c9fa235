"""Choose the machines that may run a task, and send them the commits that they lack."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

import msgspec
import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.records import Task
from travis.mailbox.store import Store
from travis.workers.cluster import bundles, check_jobs, mirrors, report_writer
from travis.workers.cluster.messages import CheckJob, CheckJobResult, MirrorSpec
from travis.workers.tasks import activity_log
from travis.workers.transport.client import ClusterClient, MachineError, MachineUnreachableError
from travis.workers.transport.machine import Machine

_RETURN_TIMEOUT_SECONDS = 600
_CHECK_PRIORITY = 1  # before any queued worker


def get_requirements_key(task: Task, for_gate: bool) -> bytes:
    """Return a value that is equal for tasks that need the same of a machine."""
    assert task.launch
    definition, launch = task.definition, task.launch
    agent = definition.reviewer if for_gate else (launch.agent, launch.choice)
    return msgspec.json.encode([for_gate, agent, definition.checks])


class MachinePool:
    """The machines of one connection. One that was passed over is tried again if it restarts."""

    def __init__(self, store: Store, client: ClusterClient, root: Path, mirror: MirrorSpec) -> None:
        self.client = client
        self.mirror = mirror
        self._store = store
        self._root = root
        # By requirements key, then by address.
        self._problems = defaultdict[bytes, dict[str, str]](dict)
        self._excluded_addresses: set[str] = set()
        self._usable_addresses: set[str] = set()
        self._departure_times: dict[str, float] = {}

    @property
    def capacity(self) -> int:
        """The number of Dask threads on machines that have not only been passed over."""
        unusable_addresses = self._excluded_addresses - self._usable_addresses
        addresses = self.client.machines.keys() - unusable_addresses
        return sum(self.client.thread_counts.get(address, 0) for address in addresses)

    def select_addresses(self, requirements_key: bytes) -> frozenset[str]:
        """Return the machines to try. Raise `machine_failed` if all have been passed over."""
        problems = self.client.version_problems | self._problems[requirements_key]
        addresses = self.client.thread_counts.keys()
        if addresses and addresses <= problems.keys() and not self._may_machine_return(problems):
            reasons = " ".join(dict.fromkeys(problems[address] for address in addresses))
            raise TravisError(ErrorCode.MACHINE_FAILED, f"No machine can run the task. {reasons}")
        return frozenset(self.client.machines.keys() - problems)

    def _may_machine_return(self, problems: dict[str, str]) -> bool:
        """Return whether a machine that has run workers left so recently that it may restart."""
        now = time.monotonic()
        return any(
            now - self._departure_times.setdefault(address, now) < _RETURN_TIMEOUT_SECONDS
            for address in self._usable_addresses - problems.keys()
        )

    def mark_usable(self, machine: Machine) -> None:
        self._usable_addresses.add(machine.address)

    def exclude_machine(self, machine: Machine, task: Task, problem: str, for_gate: bool) -> None:
        text = f"{machine.name}: {problem}"
        self._problems[get_requirements_key(task, for_gate)][machine.address] = text
        self._excluded_addresses.add(machine.address)
        activity_log.append_entry(self._store, task.id, "error", f"Passed over {text}")

    async def run_check_job(self, job: CheckJob) -> tuple[Machine, CheckJobResult]:
        """Run `job` on one machine after another, until one is not passed over."""
        task, store = job.seed.task, AsyncStore(self._store)
        select_addresses = partial(self.select_addresses, get_requirements_key(task, for_gate=True))

        async def send_commits(machine: Machine, revision: str) -> None:
            try:
                await self.send_commits(machine, task.id, job.commits)
            except MachineUnreachableError:
                raise  # the job is submitted again
            except MachineError as error:
                self.exclude_machine(machine, task, error.message, for_gate=True)

        while True:
            reply = await self.client.run_job(
                check_jobs.run_check_job, job, select_addresses, send_commits, _CHECK_PRIORITY
            )
            result = msgspec.msgpack.decode(reply.result, type=CheckJobResult)
            await store.run(report_writer.append_activity, task.id, result.activity)
            await store.run(report_writer.charge_usage, task.id, result.usage)
            if result.problem is None:
                return reply.machine, result
            self.exclude_machine(reply.machine, task, result.problem, for_gate=True)

    async def send_commits(self, machine: Machine, task_id: str, commits: Sequence[str]) -> None:
        """Prepare a mirror for the run, with `commits`. The caller holds its upload lock."""
        client, mirror, address = self.client, self.mirror, machine.address
        run_ref = mirrors.get_run_ref(mirror.run_id)
        missing_ids, shared_commits = await client.call(
            address, mirrors.negotiate_transfer, mirror.name, [run_ref, *commits]
        )
        if is_new_run := run_ref in missing_ids:
            object_ids = list({mirror.base, *commits, *mirror.refs.values()})
            missing_ids = await client.call(
                address, mirrors.find_missing_revisions, mirror.name, object_ids
            )
        elif not missing_ids:
            return
        upload_id = None
        if missing_ids:
            upload_id = await self._upload_bundle(machine, task_id, missing_ids, shared_commits)
        encoded_spec = msgspec.msgpack.encode(mirror) if is_new_run else None
        await client.call_with_retries(
            address, mirrors.install_bundle, mirror.name, upload_id, list(commits), encoded_spec
        )

    async def _upload_bundle(
        self, machine: Machine, task_id: str, object_ids: list[str], shared_commits: list[str]
    ) -> str | None:
        with TemporaryFile() as file:
            await trio.to_thread.run_sync(
                bundles.write_bundle, self._root, object_ids, shared_commits, file
            )
            if not (byte_count := os.fstat(file.fileno()).st_size):
                return None
            text = f"Sending {byte_count:,} bytes of the repository to {machine.name}."
            activity_log.append_entry(self._store, task_id, "status", text)
            return await self.client.upload_file(machine.address, file)
