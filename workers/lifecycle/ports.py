"""Allocate a range of TCP ports to each worker."""

import socket
from collections.abc import Iterator
from contextlib import suppress

from travis.mailbox.records import Worker
from travis.mailbox.states import LIVE_WORKER_STATES
from travis.mailbox.store import Store

# Half are for the worker and half for the gate, whose checks must not reach the worker's servers.
PORTS_PER_WORKER = 20
_FIRST_PORT = 20_000
_LAST_PORT = 32_000  # below the ephemeral ports of Linux


def find_free_port_range(store: Store) -> int | None:
    """Return the first port of a range that no live worker has and nothing has bound, or None."""
    return next(iter_free_port_ranges(store), None)


def iter_free_port_ranges(store: Store) -> Iterator[int]:
    allocated_ports = {
        worker.first_port for worker in store.find(Worker, status=LIVE_WORKER_STATES)
    }
    return (
        first_port
        for first_port in range(_FIRST_PORT, _LAST_PORT, PORTS_PER_WORKER)
        if first_port not in allocated_ports
        and all(map(_is_port_free, range(first_port, first_port + PORTS_PER_WORKER)))
    )


def _is_port_free(port: int) -> bool:
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


def build_port_variables(
    store: Store, worker: Worker | None, for_gate: bool = False
) -> dict[str, str]:
    """Return the variables for a live `worker`'s ports, or else for a range that is free now."""
    first_port = (
        worker.first_port
        if worker and worker.status in LIVE_WORKER_STATES
        else find_free_port_range(store)
    )
    if first_port is None:
        return {}
    if for_gate:
        first_port += PORTS_PER_WORKER // 2
    last_port = first_port + PORTS_PER_WORKER // 2 - 1
    return {"TRAVIS234_FIRST_PORT": str(first_port), "TRAVIS234_LAST_PORT": str(last_port)}
