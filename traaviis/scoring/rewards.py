"""List the signals of a task, and compute the reward from their states."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import (
    Document,
    get_field,
    get_object_list,
    get_string_list,
)

SignalState = Literal["pass", "fail", "not_applicable", "error"]
SIGNAL_STATES = get_args(SignalState)
# Reserved for executing worlds, so never applicable to a repository.
RESERVED_SIGNALS = ("native", "oracle")
_MALFORMED = RefusalCode.REWARD_MALFORMED


class Score(NamedTuple):
    status: Literal["ok", "invalid", "error"]
    validity: Literal["valid", "invalid"]
    reward: float | None


def get_planned_signals(task: Document, key: str) -> list[str]:
    return get_string_list(
        get_field(task, "verifier_plan", dict, RefusalCode.TASK_MALFORMED),
        key,
        RefusalCode.TASK_MALFORMED,
    )


def get_weighted_signals(reward: Document) -> Document:
    return get_field(reward, "signals", dict, _MALFORMED)


def has_verifier(signal: str, task: Document) -> bool:
    """Return whether `signal` has a verifier for `task`."""
    required_sections = {"tests": "test_plan", "identity": "identity_policy"}
    if signal in required_sections:
        return isinstance(task.get(required_sections[signal]), dict)
    return signal in ("citations", "finding_completeness", "patch")


def find_unimplemented_signals(task: Document) -> list[str]:
    """Return the required signals of `task` that have no verifier. Any makes an episode invalid."""
    required = set(get_planned_signals(task, "required")).difference(RESERVED_SIGNALS)
    return sorted(name for name in required if not has_verifier(name, task))


def list_scored_signals(task: Document, reward: Document) -> list[str]:
    """Validate `reward`, and return the names of the signals that have evidence."""
    names = {
        *get_weighted_signals(reward),
        *get_planned_signals(task, "required"),
        *get_planned_signals(task, "not_applicable"),
    }
    if invalid_names := [name for name in names if not re.fullmatch("[a-z][a-z0-9_]{0,63}", name)]:
        raise Refusal(
            _MALFORMED, f"A signal's name is lowercase letters, digits and _: {invalid_names[0]!r}"
        )
    for name, signal in get_weighted_signals(reward).items():
        _require_number(signal if isinstance(signal, dict) else {}, "weight", f"The signal {name}")
    for cap in get_object_list(reward, "caps", _MALFORMED):
        get_field(get_field(cap, "when", dict, _MALFORMED), "signal", str, _MALFORMED)
        _require_number(cap, "reward_max", "Each cap")
    return sorted(names.difference(RESERVED_SIGNALS))


def _require_number(document: Document, key: str, owner: str) -> None:
    value = document.get(key)
    if not isinstance(value, int | float) or not abs(value) < 1e100:
        raise Refusal(_MALFORMED, f'{owner} needs a number as its "{key}".')


def compute_score(
    task: Document, reward: Document, states: Mapping[str, SignalState], has_violations: bool
) -> Score:
    if has_violations:
        return Score("invalid", "invalid", 0.0)
    if "error" in states.values():
        return Score("error", "invalid", None)
    if any(states[name] == "not_applicable" for name in get_planned_signals(task, "required")):
        return Score("invalid", "invalid", None)
    total = 0.0
    # Add sequentially in name order: the total is hashed, and `sum` rounds differently.
    for name, signal in sorted(get_weighted_signals(reward).items()):
        if states[name] == "pass":
            total += signal["weight"]
    for cap in reward.get("caps") or []:
        condition = cap.get("when") or {}
        if condition.get("signal") in states and states[condition["signal"]] == condition.get(
            "state"
        ):
            total = min(total, float(cap["reward_max"]))
    return Score("ok", "valid", total)
