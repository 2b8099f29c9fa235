"""The interface that each worker type implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Literal

import msgspec

from travis.mailbox.records import LimitReached
from travis.supervisor.tree import ChildSpec


class InputMessage(msgspec.Struct, frozen=True):
    """Text for the agent. `id` is that of the task, dispatch or message that it comes from."""

    id: str
    text: str


class Suspension(msgspec.Struct, frozen=True):
    """Why a worker stops in mid-turn. Its dispatch stays open, and the conductor restarts it."""

    action: Literal["release", "fall_back"]
    reason: str


class TurnResult(msgspec.Struct, frozen=True):
    """The result of a turn. It is used only if the agent neither reported nor asked."""

    text: str = ""
    error: str | None = None
    limit_reached: LimitReached | None = None
    suspension: Suspension | None = None


class Runner(ABC):
    # Whether the agent keeps its conversation between turns and after a crash.
    retains_history = False
    resumable = False  # whether a turn that a crash interrupted can continue
    children: Sequence[ChildSpec] = ()
    session_id: str | None = None
    session_path: str | None = None
    model: str | None = None
    key_names: Collection[str] = ()  # the credential variables that its agent gets as provider keys
    sandbox: str | None = None
    # The part of the task prompt that tells the agent how to finish.
    reporting_instructions = "When you have finished, stop, and say briefly what you did."
    # Whether the agent has the `report` tool. Otherwise its last message holds its claims.
    has_report_tool = False
    accepts_notices = False  # whether it implements `add_notice`

    @abstractmethod
    async def run_turn(self, messages: Sequence[InputMessage]) -> TurnResult:
        """Send `messages` to the agent, and run it until it stops."""

    async def steer(self, message: InputMessage) -> None:  # noqa: B027
        """Deliver `message` during a turn. If it is not consumed, the next turn receives it."""

    async def add_notice(self, message: InputMessage) -> None:  # noqa: B027
        """Deliver `message`, which needs no reply, during a turn. It must start no other turn."""
