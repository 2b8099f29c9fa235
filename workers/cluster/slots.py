"""The slots in a Dask worker's process, and the call through which the coordinator reaches them.

A slot is a Dask task that hosts one worker. It does nothing until the coordinator starts it, so a
copy that Dask runs again after losing a machine has no effect.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from travis.callbacks import ignore
from travis.workers.cluster.messages import (
    Acknowledge,
    SlotCommand,
    SlotReport,
    SlotStatus,
    StartWorker,
)


class _RunSlots:
    def __init__(self) -> None:
        self.slots: dict[str, Slot] = {}
        self.changed_event = threading.Event()
        self.contact_time = time.monotonic()


_slots_by_run = defaultdict[str, _RunSlots](_RunSlots)


class Slot:
    """The state that a slot's thread shares with the threads that run `exchange_messages`."""

    def __init__(self, key: str, run_slots: _RunSlots) -> None:
        self.key = key
        self.commands: deque[SlotCommand] = deque()
        self.on_command: Callable[[], object] = ignore
        self._run_slots = run_slots
        self._start_time = time.monotonic()
        self._is_started = False
        self._report: SlotReport | None = None

    @property
    def seconds_since_contact(self) -> float:
        return time.monotonic() - max(self._run_slots.contact_time, self._start_time)

    def send_report(self, report: SlotReport) -> None:
        """Offer `report` until its `Acknowledge` is in `commands`. Only one can be pending."""
        self._report = report
        self._run_slots.changed_event.set()

    def get_status(self) -> SlotStatus:
        return SlotStatus(self.key, self._is_started, self._report)

    def receive_command(self, command: SlotCommand) -> None:
        if isinstance(command, StartWorker):
            if self._is_started:
                return
            self._is_started = True
        elif isinstance(command, Acknowledge):
            if not (self._report and self._report.sequence == command.sequence):
                return
            self._report = None
        self.commands.append(command)
        self.on_command()


@contextmanager
def register_slot(run_id: str, key: str) -> Iterator[Slot]:
    run_slots = _slots_by_run[run_id]
    run_slots.slots[key] = Slot(key, run_slots)
    run_slots.changed_event.set()
    try:
        yield run_slots.slots[key]
    finally:
        del run_slots.slots[key]
        run_slots.changed_event.set()


def exchange_messages(run_id: str, data: bytes, timeout_seconds: float) -> bytes:
    """Deliver the commands in `data`, wait for a change, and return each slot's status."""
    run_slots = _slots_by_run[run_id]
    run_slots.contact_time = time.monotonic()
    commands: list[SlotCommand] = msgspec.msgpack.decode(data, type=list[SlotCommand])
    for command in commands:
        if slot := run_slots.slots.get(command.slot):
            slot.receive_command(command)
    run_slots.changed_event.wait(timeout_seconds)
    run_slots.changed_event.clear()
    return msgspec.msgpack.encode([slot.get_status() for slot in list(run_slots.slots.values())])


def interrupt_exchange(run_id: str) -> None:
    """Make a waiting `exchange_messages` return, so that the coordinator can send commands."""
    _slots_by_run[run_id].changed_event.set()
