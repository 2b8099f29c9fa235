"""Find the budgets that apply to a task, and the limit that prevents it from running."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from travis.mailbox.records import (
    Budget,
    BudgetScope,
    BudgetUsage,
    GateFindings,
    LimitReached,
    Run,
    Task,
)
from travis.mailbox.store import Store
lazy from travis.mailbox.budget import find_reached_limit

_ZERO_USAGE = BudgetUsage()
# A stored format: verdicts signed without `GateFindings.limit_reached` have only this `reason`.
_STORED_LIMIT_PATTERN = (
    r"The (?P<scope>task|run) reached its limit of (?:"
    r"\$(?P<usd>\d+(?:\.\d+)?(?:e[+-]\d+)?)"
    r"|(?P<tokens>\d[\d,]*) tokens"
    r"|(?P<seconds>\d+(?:\.\d+)?(?:e[+-]\d+)?) s of work)\."
)


class BudgetAccount(NamedTuple):
    """A budget, and the usage that counts against it."""

    scope: BudgetScope
    budget: Budget
    usage: BudgetUsage


def get_default_budget(attempt_count: int) -> Budget:
    """Return the limits that make an unattended task with `attempt_count` attempts terminate."""
    return Budget(tokens=30_000_000 * attempt_count, seconds=2 * 3600 * attempt_count)


def sum_usage(tasks: Iterable[Task]) -> BudgetUsage:
    return sum((task.spend for task in tasks), BudgetUsage())


def get_accounts(store: Store, task_id: str) -> list[BudgetAccount]:
    """Return the task's account, shared by all its attempts, then the run's if it has a budget."""
    task = store.get(Task, task_id)
    attempts = store.find(Task, parent_id=task.parent_id) if task.parent_id else [task]
    accounts = [BudgetAccount("task", task.budget, sum_usage(attempts))]
    if (run_budget := store.get(Run, task.run_id).budget) != Budget():
        run_usage = sum_usage(store.find(Task, run_id=task.run_id))
        accounts.append(BudgetAccount("run", run_budget, run_usage))
    return accounts


def get_shared_accounts(store: Store, task_id: str) -> list[BudgetAccount]:
    """Return those accounts of the task that other workers are also charged to."""
    is_attempt = store.get(Task, task_id).parent_id is not None
    accounts = get_accounts(store, task_id)
    return [account for account in accounts if account.scope == "run" or is_attempt]


def check_accounts(
    accounts: Sequence[BudgetAccount], additional_usage: BudgetUsage = _ZERO_USAGE
) -> LimitReached | None:
    """Return the first limit of `accounts` that is reached once `additional_usage` is added."""
    for scope, budget, usage in accounts:
        if reached := find_reached_limit(budget, usage + additional_usage, scope):
            return reached
    return None


def get_stored_limit(findings: GateFindings) -> LimitReached | None:
    """Return the limit that ended the task of `findings`, or None if it ended for another cause."""
    if findings.limit_reached:
        return findings.limit_reached
    if not (match := re.fullmatch(_STORED_LIMIT_PATTERN, findings.reason)):
        return None
    scope: BudgetScope = "run" if match["scope"] == "run" else "task"
    if match["tokens"]:
        return LimitReached(scope, "tokens", float(match["tokens"].replace(",", "")))
    if match["usd"]:
        return LimitReached(scope, "usd", float(match["usd"]))
    return LimitReached(scope, "seconds", float(match["seconds"]))


def find_blocking_limit(
    accounts: Sequence[BudgetAccount], findings: GateFindings | None
) -> LimitReached | None:
    """Return the limit of `accounts` that prevents more work after a verdict with `findings`.

    A worker stops before a reply that would exceed a limit, so its usage can be below the limit
    that ended it. That limit blocks until it is raised.
    """
    stored = get_stored_limit(findings) if findings else None
    if stored and any(_has_same_limit(account, stored) for account in accounts):
        return stored
    return check_accounts(accounts)


def _has_same_limit(account: BudgetAccount, stored: LimitReached) -> bool:
    limit: float | None = getattr(account.budget, stored.unit)
    if account.scope != stored.scope or limit is None:
        return False
    if stored.unit == "tokens":
        return limit == stored.limit
    return f"{limit:g}" == f"{stored.limit:g}"  # a stored reason has six significant digits
