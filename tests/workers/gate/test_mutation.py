import trio

from support.gate import verify_edit
from travis.mailbox.records import Mutant, MutationResult
from travis.traaviis.verification.evidence.file_changes import FileChange
from travis.traaviis.verification.runners import results
from travis.workers.config import OrchestrationSettings
from travis.workers.gate import mutation
from travis.workers.gate.isolation import run_in_background

CHANGES = [
    FileChange("a.py", "added", "product", b"", b"a = 1\nb = 2\nc = 3\n"),
    FileChange("b.py", "added", "product", b"", b"d = True\n"),
]


def make_results(outcome, name="test_a"):
    test_case = results.TestCase(file="test.py", name=name, outcome=outcome, runner="pytest")
    return {"check": {test_case.id: test_case}}


async def run_mutants(run_tests, time_limit_seconds):
    mutation_run = mutation.MutationRun()

    async def run_all():
        await mutation.run_mutants(mutation_run, CHANGES, run_tests, expected_seconds=10)
        mutation_run.mark_finished()

    async with run_in_background(run_all):
        await mutation.wait_for_mutants(mutation_run, trio.current_time() + time_limit_seconds)
    evidence = {"check": list(make_results("passed")["check"].values())}
    mutants = mutation.list_mutants(CHANGES)
    return mutation.summarize_mutants(mutants, mutation_run.results, evidence)


async def test_survivors_are_listed_and_invalid_mutants_are_not_counted():
    # In the third, only a test that is not evidence runs and fails.
    outcomes = [("failed",), ("passed",), ("failed", "test_other"), ("failed",)]
    calls = []

    async def run_tests(path, content):
        calls.append((path, content))
        return make_results(*outcomes[len(calls) - 1])

    survivor = Mutant(path="b.py", line=1, description="replaced `True` with `False`")
    assert await run_mutants(run_tests, 60) == MutationResult(killed_count=2, survivors=[survivor])
    assert calls[:2] == [("a.py", b"a = 2\nb = 2\nc = 3\n"), ("b.py", b"d = False\n")]


def test_a_change_without_mutable_code_has_no_mutants():
    assert not mutation.list_mutants([FileChange("a.py", "added", "product", b"", b"import a\n")])


async def test_a_run_that_cannot_finish_within_the_time_limit_is_not_started(mock_clock):
    async def run_tests(path, content):
        mock_clock.jump(4)
        return make_results("failed")

    assert await run_mutants(run_tests, 10) == MutationResult(killed_count=2, untested_count=2)
    assert trio.current_time() == 8


async def test_a_run_that_the_time_limit_interrupts_is_untested(mock_clock):
    async def run_tests(path, content):
        mock_clock.jump(11)
        await trio.sleep_forever()

    assert await run_mutants(run_tests, 10) == MutationResult(killed_count=0, untested_count=4)


async def test_an_endless_loop_is_killed_and_later_mutants_still_run(mock_clock):
    async def run_tests(path, content):
        if path == "b.py":
            mock_clock.jump(3)
            await trio.sleep_forever()
        return make_results("failed")

    assert await run_mutants(run_tests, 10) == MutationResult(killed_count=4)


async def verify_weakly_tested_change(directory, mutation_seconds):
    edit = {
        "pager.js": "exports.isFull = (count) => count >= 10\n",
        "limits.js": "exports.isStrict = true\n",
        "pager.test.js": "const { test } = require('node:test')\n"
        "test('is full', (t) => t.assert.ok(require('./pager.js').isFull(10)))\n",
    }
    files = {"pager.js": "exports.isFull = (count) => false\n", "limits.js": "\n"}
    settings = OrchestrationSettings(mutation_seconds=mutation_seconds)
    return await verify_edit(directory, files, edit, "node --test", settings=settings)


async def test_the_gate_reports_survivors_and_still_verifies(tmp_path):
    findings = await verify_weakly_tested_change(tmp_path, 120)
    survivor = Mutant(path="limits.js", line=1, description="replaced `true` with `false`")
    assert findings.status == "verified"
    assert findings.mutation == MutationResult(killed_count=2, survivors=[survivor])


async def test_a_time_limit_of_zero_disables_mutation(tmp_path):
    findings = await verify_weakly_tested_change(tmp_path, 0)
    assert (findings.status, findings.mutation) == ("verified", None)
