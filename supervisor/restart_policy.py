"""Decide what follows a child's exit, by the rules of Erlang/OTP's supervisor, without I/O."""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

RestartType = Literal["permanent", "transient", "temporary"]
ExitReason = Literal["normal", "shutdown", "abnormal"]
RestartStrategy = Literal["one_for_one", "rest_for_one", "one_for_all", "simple_one_for_one"]


class RestartPolicy(msgspec.Struct, frozen=True):
    """The supervisor shuts down after more than `intensity` restarts within `period` seconds."""

    strategy: RestartStrategy = "one_for_one"
    intensity: int = 1
    period: float = 5


class RestartStep(msgspec.Struct, frozen=True):
    """`close` retains a finished child's spec for a later group restart; `remove` drops it."""

    action: Literal["stop", "start", "close", "remove", "shut_down"]
    child_id: str


def plan_restart(
    policy: RestartPolicy,
    restart_types: Mapping[str, RestartType],
    restart_times: Sequence[float],
    child_id: str,
    reason: ExitReason,
    now: float,
) -> tuple[list[float], list[RestartStep]]:
    """Return the new window of restart times, and the steps to perform in order."""
    restart_type = restart_types[child_id]
    if restart_type == "temporary" or (restart_type == "transient" and reason != "abnormal"):
        should_remove = restart_type == "temporary" or policy.strategy == "simple_one_for_one"
        return list(restart_times), [RestartStep("remove" if should_remove else "close", child_id)]

    recent_restart_times = [
        *(restart_time for restart_time in restart_times if now - restart_time <= policy.period),
        now,
    ]
    if len(recent_restart_times) > policy.intensity:
        return recent_restart_times, [RestartStep("shut_down", child_id)]

    start_order = list(restart_types)
    groups = {
        "one_for_all": start_order,
        "rest_for_one": start_order[start_order.index(child_id) :],
    }
    group = groups.get(policy.strategy, [child_id])
    stop_steps = [
        RestartStep("stop", sibling_id) for sibling_id in reversed(group) if sibling_id != child_id
    ]
    start_steps = [
        RestartStep("remove" if restart_types[c] == "temporary" else "start", c) for c in group
    ]
    return recent_restart_times, stop_steps + start_steps
