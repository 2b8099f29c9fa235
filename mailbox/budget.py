"""Merge budgets, and compare them with each other and with usage."""

from collections.abc import Iterator

from travis.mailbox.records import Budget, BudgetScope, BudgetUnit, BudgetUsage, LimitReached

_LIMIT_FORMATS: dict[BudgetUnit, str] = {
    "usd": "${:g}",
    "tokens": "{:,.0f} tokens",
    "seconds": "{:g} s of work",
}


def _iter_limits(budget: Budget) -> Iterator[tuple[BudgetUnit, float]]:
    """Yield (unit, limit) for each limit that `budget` sets."""
    for unit in _LIMIT_FORMATS:
        if limit := getattr(budget, unit):
            yield unit, limit


def merge_budgets(overrides: Budget, defaults: Budget) -> Budget:
    """Return `overrides`, with each unset limit taken from `defaults`."""
    return Budget(
        usd=overrides.usd or defaults.usd,
        tokens=overrides.tokens or defaults.tokens,
        seconds=overrides.seconds or defaults.seconds,
    )


def subtract_usage(budget: Budget, usage: BudgetUsage) -> Budget:
    """Return what remains of each limit of `budget` after `usage`. Unset limits stay unset."""
    return Budget(
        usd=budget.usd and budget.usd - usage.usd,
        tokens=budget.tokens and budget.tokens - usage.tokens,
        seconds=budget.seconds and budget.seconds - usage.seconds,
    )


def get_usage_difference(usage: BudgetUsage, earlier_usage: BudgetUsage) -> BudgetUsage:
    """Return the usage that turns `earlier_usage` into `usage` when it is added."""
    return BudgetUsage(
        tokens=usage.tokens - earlier_usage.tokens,
        usd=usage.usd - earlier_usage.usd,
        seconds=usage.seconds - earlier_usage.seconds,
        cost_known=usage.cost_known or not earlier_usage.cost_known,
    )


def estimate_unseen_usage(
    usage: BudgetUsage, usage_at_last_contact: BudgetUsage, consumer_count: int
) -> BudgetUsage:
    """Return what the other consumers have used since the last contact, if each used as much.

    A consumer that counts this against the budget stops at an equal share of what remained.
    """
    difference, count = (
        get_usage_difference(usage, usage_at_last_contact),
        max(consumer_count - 1, 0),
    )
    return BudgetUsage(
        tokens=difference.tokens * count,
        usd=difference.usd * count,
        seconds=difference.seconds * count,
    )


def has_higher_limit(requested: Budget, allowed: Budget) -> bool:
    """Return whether `requested` exceeds `allowed` in a unit that both set."""
    return any((getattr(requested, unit) or 0) > limit for unit, limit in _iter_limits(allowed))


def is_over_budget(budget: Budget, usage: BudgetUsage) -> bool:
    """Return whether `usage` exceeds a limit of `budget`. Usage equal to a limit does not."""
    return any(getattr(usage, unit) > limit for unit, limit in _iter_limits(budget))


def find_reached_limit(
    budget: Budget, usage: BudgetUsage, scope: BudgetScope
) -> LimitReached | None:
    """Return the first limit of `budget` that `usage` equals or exceeds, or None.

    A cost limit counts as reached when the cost is unknown, because it cannot be enforced.
    """
    if budget.usd and not usage.cost_known:
        return LimitReached(scope, "usd", budget.usd, is_usage_unknown=True)
    for unit, limit in _iter_limits(budget):
        if getattr(usage, unit) >= limit:
            return LimitReached(scope, unit, limit)
    return None


def format_limit_message(reached: LimitReached) -> str:
    """Return the sentence that tells the user about `reached`."""
    amount = _LIMIT_FORMATS[reached.unit].format(reached.limit)
    if not reached.is_usage_unknown:
        return f"The {reached.scope} reached its limit of {amount}."
    cause = "the cost of a reply is unknown" if reached.unit == "usd" else "no agent reports tokens"
    return f"The {reached.scope} stopped because its limit of {amount} cannot be enforced: {cause}."
