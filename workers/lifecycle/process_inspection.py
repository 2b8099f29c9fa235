"""Read a worker's supervisor tree, and sample its CPU and memory usage."""

import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

import msgspec
import psutil

from travis.mailbox.store import Store
from travis.supervisor.tree import SupervisorNode
from travis.workers.lifecycle.rpc_client import ShowTree, call_worker


def fetch_supervisor_tree(store: Store, worker_id: str) -> list[SupervisorNode]:
    return msgspec.convert(
        call_worker(store, worker_id, ShowTree(), timeout_seconds=2), list[SupervisorNode]
    )


class ProcessUsage(msgspec.Struct, frozen=True):
    cpu_percent: float = 0  # in percent of one core
    memory_bytes: int = 0  # resident bytes
    process_count: int = 0

    def __add__(self, other: ProcessUsage) -> ProcessUsage:
        return ProcessUsage(
            self.cpu_percent + other.cpu_percent,
            self.memory_bytes + other.memory_bytes,
            self.process_count + other.process_count,
        )


class ProcessUsageSampler:
    """Measures each process together with its descendants."""

    def __init__(self) -> None:
        # By pid: the time of the sample, and the CPU seconds used until then.
        self._previous_samples: dict[int, tuple[float, float]] = {}

    def sample(self, pids: Collection[int]) -> dict[int, ProcessUsage]:
        """Return the usage of `pids`. CPU is averaged since the last sample or the start."""
        children_by_pid, usage_by_pid, samples = defaultdict(list), {}, {}
        # One pass for all pids. `Process.children` would list every process once per pid.
        for process in psutil.process_iter() if pids else ():
            with suppress(psutil.Error):
                children_by_pid[process.as_dict(["ppid"])["ppid"]].append(process)
        for pid in pids:
            with suppress(psutil.Error):
                process_tree, cpu_seconds, memory_bytes = [psutil.Process(pid)], 0.0, 0
                for process in process_tree:
                    process_tree += children_by_pid.pop(process.pid, [])
                    with suppress(psutil.Error):
                        cpu_seconds += sum(process.cpu_times()[:4])  # includes reaped children
                        memory_bytes += process.memory_info().rss
                samples[pid] = (time.time(), cpu_seconds)
                previous_time, previous_cpu_seconds = self._previous_samples.get(pid) or (
                    process_tree[0].create_time(),
                    0,
                )
                cpu_fraction = max(0, cpu_seconds - previous_cpu_seconds) / max(
                    samples[pid][0] - previous_time, 0.5
                )
                usage_by_pid[pid] = ProcessUsage(
                    100 * cpu_fraction, memory_bytes, len(process_tree)
                )
        self._previous_samples = samples
        return usage_by_pid
