"""Time the gate: from a worker's report to its verdict, over one run of a 5 s suite.

    .venv/bin/python scripts/bench_gate.py [--runs N]

The change is a fix with a new test. In `after_own_run`, the worker runs the suite before it
reports, so the baseline has had time to finish. In `immediate`, it reports at once.
`edited_test` is like the first, but the worker extends an existing test, so the old tests run too.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from pathlib import Path

from bench_workers import BIN_DIRECTORY, Metrics, create_isolated_repository, run_timed

from travis.git import run_git
from travis.ui.demo.mock_model_server import (
    MockRequestHandler,
    MockToolCall,
    ScriptStep,
    reply_in_order,
)
from travis.workers.git import commits

CHECK_COMMAND = "pytest -q"
TEST_COUNT = 50
TEST_SECONDS = 0.1
PAGER_SOURCE = "def count_pages(row_count, page_size):\n    return {}\n"
TEST_SOURCE = """

def test_{row_count}_rows():
    time.sleep({seconds})
    assert count_pages({row_count}, 10) == {page_count}
"""


def format_test(row_count: int, page_count: int) -> str:
    return TEST_SOURCE.format(row_count=row_count, page_count=page_count, seconds=TEST_SECONDS)


OLD_TESTS = "import time\n\nfrom pager import count_pages\n" + "".join(
    format_test(10 * page_count, page_count) for page_count in range(TEST_COUNT)
)
BASE_FILES = {
    # The plugins that Travis's own environment happens to have are no part of this project.
    "pytest.ini": "[pytest]\naddopts = --disable-plugin-autoload\n",
    "pager.py": PAGER_SOURCE.format("row_count // page_size"),
    "test_pager.py": OLD_TESTS,
}
CHANGED_FILES = {
    "pager.py": PAGER_SOURCE.format("(row_count + page_size - 1) // page_size"),
    "test_pager.py": OLD_TESTS + format_test(11, 2),
}
EDITED_TEST_FILES = CHANGED_FILES | {
    "test_pager.py": OLD_TESTS + "    assert count_pages(11, 10) == 2\n"
}
SCENARIOS = {
    "after_own_run": (CHANGED_FILES, True),
    "immediate": (CHANGED_FILES, False),
    "edited_test": (EDITED_TEST_FILES, True),
}


def time_suite(repo: Path) -> float:
    start_time = time.perf_counter()
    subprocess.run(CHECK_COMMAND, shell=True, cwd=repo, check=True, capture_output=True)
    return time.perf_counter() - start_time


def measure_handoff(files: dict[str, str], runs_suite_first: bool) -> Metrics:
    report_times = []

    def send_report(exchange: MockRequestHandler) -> ScriptStep:
        report_times.append(time.perf_counter())
        return MockToolCall("report", summary="Done.")

    edits: list[str | MockToolCall] = [
        MockToolCall("write", path=path, content=content) for path, content in files.items()
    ]
    command = CHECK_COMMAND if runs_suite_first else "true"
    script = reply_in_order(edits, MockToolCall("bash", command=command), send_report, "Done.")
    with create_isolated_repository(script) as repo:
        for path, content in BASE_FILES.items():
            (repo / path).write_text(content)
        run_git(repo, "add", "--all")
        run_git(repo, "commit", "-mAdd the pager", env=commits.get_identity_variables(repo))
        argv = [BIN_DIRECTORY / "travis234", "handoff", "Count a partial page.", "--json"]
        task, _ = run_timed([*argv, "--check", CHECK_COMMAND], repo)
        gate_seconds = time.perf_counter() - report_times[0]
        if task["verdict"] != "verified":
            raise SystemExit(f"Expected `verified`, got `{task['verdict']}`: {task['reason']}")
        suite_seconds = time_suite(repo)
    return {
        "suite_seconds": suite_seconds,
        "report_to_verdict_seconds": gate_seconds,
        "gate_over_suite": gate_seconds / suite_seconds,
        "mutant_count": task["mutation"]["killedCount"] + len(task["mutation"]["survivors"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=1, metavar="N", help="default: 1")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error(f"--runs must be at least 1, not {args.runs}")
    for name, (files, runs_suite_first) in SCENARIOS.items():
        samples = [measure_handoff(files, runs_suite_first) for _ in range(args.runs)]
        medians = {key: round(statistics.median(s[key] for s in samples), 2) for key in samples[0]}
        print(json.dumps({name: medians, "load": round(os.getloadavg()[0], 2)}), flush=True)


if __name__ == "__main__":
    main()
