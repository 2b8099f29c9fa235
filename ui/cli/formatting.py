"""Format durations, ages, costs and usage as text."""

from datetime import UTC, datetime

from travis.mailbox.records import BudgetUsage
from travis.text import format_count


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def format_age(timestamp: str) -> str:
    return format_duration((datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds())


def format_cost(usage: BudgetUsage) -> str:
    decimal_places = 4 if 0 < usage.usd < 0.1 else 2
    amount = f"${usage.usd:.{decimal_places}f}"
    if usage.cost_known:
        return amount
    return f"over {amount}" if usage.usd else "price unknown"


def format_usage(usage: BudgetUsage) -> str:
    parts = [format_cost(usage)]
    if usage.tokens:  # 0 means that the agent reported none
        parts.append(format_count(usage.tokens, "token"))
    return ", ".join([*parts, f"{format_duration(usage.seconds)} of work"])
