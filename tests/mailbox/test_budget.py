"""Comparison of budgets with each other and with usage."""

import msgspec
import pytest

from travis.mailbox.budget import (
    find_reached_limit,
    has_higher_limit,
    is_over_budget,
    merge_budgets,
    subtract_usage,
)
from travis.mailbox.records import Budget, BudgetUsage, GateFindings, LimitReached, Packet


def test_merge_takes_only_unset_limits_from_the_defaults():
    assert merge_budgets(Budget(usd=1), Budget(usd=5, tokens=9)) == Budget(usd=1, tokens=9)


@pytest.mark.parametrize("unit", ["usd", "tokens", "seconds"])
@pytest.mark.parametrize(
    ("amount", "is_reached", "is_over"), [(9, False, False), (10, True, False), (11, True, True)]
)
def test_usage_equal_to_a_limit_reaches_it_without_exceeding_it(unit, amount, is_reached, is_over):
    budget, usage = Budget(**{unit: 10}), BudgetUsage(**{unit: amount})
    expected = LimitReached("task", unit, 10) if is_reached else None
    assert find_reached_limit(budget, usage, "task") == expected
    assert is_over_budget(budget, usage) == is_over


def test_unknown_cost_reaches_only_a_cost_limit():
    usage = BudgetUsage(cost_known=False)
    assert find_reached_limit(Budget(usd=3), usage, "run") == LimitReached("run", "usd", 3, True)
    assert find_reached_limit(Budget(tokens=3), usage, "run") is None


@pytest.mark.parametrize(
    ("requested", "expected"),
    [(Budget(usd=3), True), (Budget(usd=2), False), (Budget(tokens=99), False), (Budget(), False)],
)
def test_higher_limit_compares_only_units_that_both_budgets_set(requested, expected):
    assert has_higher_limit(requested, Budget(usd=2)) == expected


def test_subtraction_leaves_unset_limits_unset():
    remaining = subtract_usage(Budget(usd=2, tokens=10), BudgetUsage(usd=0.5, tokens=4, seconds=9))
    assert remaining == Budget(usd=1.5, tokens=6)


def test_unset_limit_is_absent_from_signed_json():
    for value in (GateFindings(status="failed", reason=""), Packet(outcome="failed", summary="")):
        assert "limitReached" not in msgspec.to_builtins(value)
