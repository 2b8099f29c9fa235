"""The budgets that apply to a task, and the limit that blocks a retry."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.record_builders import TaskBuilder, add_run
from travis.mailbox.records import Budget, BudgetUsage, GateFindings, LimitReached
from travis.mailbox.store import Store
from travis.workers.tasks.budgets import (
    BudgetAccount,
    check_accounts,
    find_blocking_limit,
    get_accounts,
    get_stored_limit,
)

TOKEN_LIMIT = LimitReached("task", "tokens", 1000)


def make_findings(reason="Any wording.", **fields):
    return GateFindings(status="failed", reason=reason, **fields)


def make_account(token_limit, scope="task"):
    return BudgetAccount(scope, Budget(tokens=token_limit), BudgetUsage(tokens=900))


def test_accounts_sum_the_usage_of_attempts_and_of_the_run(tmp_path):
    store = Store(tmp_path)
    run = add_run(store, budget=Budget(tokens=100))
    race = TaskBuilder(store, "race", run)
    TaskBuilder(store, "other", run, spend=BudgetUsage(tokens=4))
    TaskBuilder(store, "race/1", run, parent_id=race.id, spend=BudgetUsage(tokens=1))
    attempt = TaskBuilder(store, "race/2", run, parent_id=race.id, spend=BudgetUsage(tokens=2))
    accounts = get_accounts(store, attempt.id)
    assert [(account.scope, account.usage.tokens) for account in accounts] == [
        ("task", 3),
        ("run", 7),
    ]


def test_additional_usage_counts_against_every_account():
    accounts = [make_account(5000), make_account(1000, "run")]
    assert check_accounts(accounts, BudgetUsage(tokens=99)) is None
    assert check_accounts(accounts, BudgetUsage(tokens=100)) == LimitReached("run", "tokens", 1000)


def test_stored_limit_blocks_until_it_is_changed():
    findings = make_findings(limit_reached=TOKEN_LIMIT)
    assert find_blocking_limit([make_account(1000)], findings) == TOKEN_LIMIT
    assert find_blocking_limit([make_account(1001)], findings) is None


def test_stored_limit_does_not_block_another_scope():
    findings = make_findings(limit_reached=TOKEN_LIMIT)
    assert find_blocking_limit([make_account(1000, "run")], findings) is None


def test_exhausted_account_blocks_without_a_stored_limit():
    assert find_blocking_limit([make_account(900)], None) == LimitReached("task", "tokens", 900)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("The task reached its limit of 8,000 tokens.", LimitReached("task", "tokens", 8000)),
        ("The run reached its limit of $0.5.", LimitReached("run", "usd", 0.5)),
        ("The task reached its limit of 1e+06 s of work.", LimitReached("task", "seconds", 1e6)),
        ("The worker gave up: The task reached its limit of $3.", None),
        ("The task reached its limit of $.", None),
    ],
)
def test_limit_is_parsed_from_a_verdict_that_has_only_a_reason(reason, expected):
    assert get_stored_limit(make_findings(reason)) == expected


@given(st.floats(1e-9, 1e12))
def test_rounded_limit_in_a_stored_reason_still_blocks(usd):
    findings = make_findings(f"The task reached its limit of ${usd:g}.")
    assert find_blocking_limit([BudgetAccount("task", Budget(usd=usd), BudgetUsage())], findings)
    raised_account = BudgetAccount("task", Budget(usd=usd * 1.001), BudgetUsage())
    assert find_blocking_limit([raised_account], findings) is None
