"""eval, batch, compare, export and report, as they are typed."""

import csv
import io
import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from support import get_fixture_path, write_files
from support.batches import (
    FIX_EVEN_TASKS_SCRIPT,
    FIX_SCRIPT,
    make_multi_task_package,
    make_shell_candidate,
    run_test_batch,
    write_candidate_set,
)
from support.evals import (
    EPISODE_OPTIONS,
    copy_reference_case,
    read_directory_contents,
    set_json_value,
)
from travis.mailbox.records import Budget
from travis.ui.report.plot import compute_ticks
from travis.ui.trvs import run_command_line

MARKUP_TEXT = '=1+1 </pre><script>alert(1)</script><img src=x> "\x1b[31m\uffff'
SANDBOX_FLAGS = [] if EPISODE_OPTIONS.sandbox else ["--no-sandbox"]


@pytest.fixture
def trvs(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_trvs(*args, status=0):
        capfd.readouterr()
        code = run_command_line(list(map(str, args)))
        out, err = capfd.readouterr()
        assert code == status, out + err
        return json.loads(out) if "--json" in args and out else out + err

    return run_trvs


def load_fixture(name):
    return json.loads(get_fixture_path(f"traaviis/{name}").read_bytes())


def strip_added_fields(report):
    """Return `report` without the fields that TRAAVIIS does not have."""
    report.pop("statistics")
    for totals in [report["totals"], *(c["totals"] for c in report.get("candidates", ()))]:
        for key in ("reward_mean_scored", "not_run"):
            totals.pop(key, None)
    return report


@pytest.fixture
def reference(tmp_path):
    """The reference package, its candidates' commands, and the options that they were run with."""
    commands = {}
    for name in ("correct", "wrong-fix"):
        case = load_fixture("expected.json")["candidates"][name]
        directory, (program, *args) = write_files(tmp_path / name, case["files"]), case["argv"]
        files = (str(directory / arg) if arg in case["files"] else arg for arg in args)
        commands[name] = [shutil.which(program), *files]
    host = [
        "--platform",
        "linux-x86_64",
        "--toolchain",
        get_fixture_path("traaviis/toolchain.json"),
    ]
    return copy_reference_case("packages/splits", tmp_path / "package"), commands, [*host, "--json"]


def test_eval_report_matches_reference_except_mean(trvs, reference, tmp_path):
    package, commands, options = reference
    actual = trvs(
        "eval", package, "--split=train", "--output=o", *options, "--", *commands["correct"]
    )
    assert actual == json.loads((tmp_path / "o/evaluation.json").read_bytes())
    expected = load_fixture("reports/eval.json")
    expected["aggregation_profile"] |= {
        "profile": "travis.aggregation.mean-over-all.v1",
        "population": "all_episodes",
        "unscored_policy": "zero",
    }
    assert strip_added_fields(actual) == expected
    assert trvs("verify-episode", f"o/{actual['episodes'][0]['bundle']}", "--json")["ok"]


def test_batch_report_matches_reference(trvs, reference, tmp_path):
    package, commands, options = reference
    entries = [{"candidate_key": key, "argv": commands[key]} for key in reversed(commands)]
    set_json_value(write_candidate_set(tmp_path / "c.json"), ["candidates"], entries)
    actual = trvs("batch", package, "train", "--candidates=c.json", "--output=o", *options)
    assert strip_added_fields(actual) == load_fixture("reports/batch.json")
    task = actual["tasks"][1]
    sides = [f"o/candidates/{k}/episodes/{e['episode_id']}" for k, e in task["episodes"].items()]
    written = (tmp_path / "o" / task["comparisons"][0]["comparison_member"]).read_bytes()
    assert json.loads(written) == trvs("compare", *sides, "--json")


def test_compare_matches_reference_and_rejects_invalid_pairs(trvs, tmp_path):
    for name in ("wrong-fix", "correct", "frozen-correct"):
        copy_reference_case(f"episodes/{name}", tmp_path / name)
    assert "right higher by 0.5" in trvs("compare", "wrong-fix", "correct", "--output=c.json")
    assert json.loads((tmp_path / "c.json").read_bytes()) == load_fixture("reports/compare.json")
    assert "[TASK_MISMATCH]" in trvs("compare", "correct", "frozen-correct", status=2)
    assert "[EPISODE_UNAVAILABLE]" in trvs("compare", "correct", "absent", status=2)
    set_json_value(tmp_path / "wrong-fix/receipt.json", ["reward"], 1.0)
    assert "[EPISODE_EVIDENCE_MISMATCH]" in trvs("compare", "wrong-fix", "correct", status=1)


def test_exported_episode_matches_reference(trvs, reference, tmp_path):
    _, commands, options = reference
    package = copy_reference_case("packages/repair", tmp_path / "repair")
    (split,) = json.loads((package / "environment.json").read_bytes())["splits"]
    trvs("eval", package, "--split", split, "--output=o", *options, "--", *commands["correct"])
    (directory,) = trvs("export", "o", "--output=bundles", "--json")["episodes"]
    actual, expected = (
        read_directory_contents(directory),
        read_directory_contents(get_fixture_path("traaviis/episodes/correct")),
    )
    assert actual.keys() == expected.keys()
    assert [path for path in actual if actual[path][0] != expected[path][0]] == [
        "episode-bundle.json"
    ]


def test_unknown_or_empty_split_is_rejected(trvs, reference):
    for split, code in (("nope", "SPLIT_UNKNOWN"), ("none", "SPLIT_EMPTY")):
        assert f"[{code}]" in trvs("eval", reference[0], "--split", split, "--", "true", status=2)


def test_exported_episode_verifies_without_its_batch(trvs, tmp_path):
    hidden = {"check.sh": "grep -qx 10 limit.cfg"}
    package = make_multi_task_package(tmp_path / "e", 2, command="sh check.sh", hidden=hidden)
    trvs("archive-bundle", package, "p.tar.zst")
    report = trvs(
        "eval", "p.tar.zst", "--output=o", "--json", *SANDBOX_FLAGS, "--", "sh", "-c", FIX_SCRIPT
    )
    episode_id = report["episodes"][0]["episode_id"]
    assert "No episode" in trvs("export", "o", "zz", "--output=x", status=2)
    trvs("export", "o", episode_id[8:16], "--output=x")
    (next((tmp_path / "o").rglob("limit.cfg"))).write_text("2\n")
    assert "[SHELF_DAMAGED]" in trvs("export", "o", "--output=y", status=2)
    shutil.rmtree(tmp_path / "o")
    trvs("verify-episode", f"x/{episode_id}", *SANDBOX_FLAGS)


def test_eval_reports_mean_over_all_episodes_and_exits_1_on_error(trvs, tmp_path):
    script = f"grep -q 'Task 0' || exit 75; {FIX_SCRIPT}"
    package = make_multi_task_package(tmp_path / "e", 2)
    output = trvs(
        "eval", package, "--retries=0", "--no-sandbox", "--", "sh", "-c", script, status=1
    )
    assert output.startswith(
        "agent: solved 1 of 2 (1 error), mean reward 0.50 (95%: 0.09 to 0.91)."
    )
    assert "mean over the 1 scored episodes only: 1.00" in output


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def batch_with_markup(tmp_path):
    """Run a batch that has markup in every untrusted text, and that its budget stops early."""
    (tmp_path / "hostile").write_text(MARKUP_TEXT)
    print_markup = f"cat {tmp_path}/hostile"
    make_multi_task_package(tmp_path / "e", 3, command=f"{print_markup}; grep -qx 10 limit.cfg")
    set_json_value(tmp_path / "e/env.json", ["name"], MARKUP_TEXT)
    for number in range(3):
        task, objective = tmp_path / f"e/t{number}.json", f"Task {number}: {MARKUP_TEXT}"
        set_json_value(task, ["instructions", "objective"], objective)
    package = tmp_path / MARKUP_TEXT.replace("/", "")
    assert run_command_line(["pack", str(tmp_path / "e"), str(package)]) == 0
    usage_script = """echo '{"type": "usage", "tokens": 5, "usd": 1}'; """
    agents = (
        make_shell_candidate(
            "even", f"{usage_script}{print_markup} | tee new; {FIX_EVEN_TASKS_SCRIPT}"
        ),
        make_shell_candidate("down", usage_script + "exit 75"),
    )
    run_test_batch(
        [package, make_multi_task_package(tmp_path / "f", 1)],
        tmp_path / "o",
        *agents,
        jobs=1,
        retries=0,
        budget=Budget(usd=6),
    )


def test_html_report_is_self_contained_and_escapes_markup(trvs, batch_with_markup, tmp_path):
    trvs("report", "o")
    page = ParsedPage((tmp_path / "o/report.html").read_text())
    names = [tag for tag, _ in page.tags]
    assert (names.count("script"), names.count("img"), names.count("article")) == (1, 0, 6)
    links = {attrs[key] for _, attrs in page.tags for key in ("href", "src") if key in attrs}
    assert links == {"#_", *(f"#{attrs['id']}" for _, attrs in page.tags if "id" in attrs)}
    assert "\x1b" not in page.text and "+=1+1 </pre><script>" in page.text
    for text in ("2 of 8 episodes have not been run", "3 errors", "Test output", "US dollars"):
        assert text in page.text


def test_csv_lists_every_episode_and_escapes_formulas(trvs, batch_with_markup):
    rows = list(csv.DictReader(io.StringIO(trvs("report", "o", "--csv=-"))))
    assert sorted(row["status"] for row in rows) == ["error"] * 3 + ["not_run"] * 2 + ["ok"] * 3
    assert sum(float(row["usd"]) for row in rows) == 6
    assert rows[0]["task"].startswith("'=1+1")


def test_junit_counts_match_test_cases(trvs, batch_with_markup, tmp_path):
    trvs("report", "o", "--junit=j.xml")
    down, even = ElementTree.parse(tmp_path / "j.xml").getroot()
    for suite in (down, even):
        for key, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            assert int(suite.get(key)) == len(suite.findall(f"testcase/{tag}"))
    assert (down.get("errors"), even.get("failures"), len(even)) == ("3", "1", 4)
    assert re.search("</pre><script>", even.find("testcase/failure").text)


def test_missing_or_corrupt_results_are_rejected(trvs, tmp_path):
    assert "[RESULTS_MISSING]" in trvs("report", ".", status=2)
    write_files(tmp_path, {"trvs-store/results.db": "not a database" * 20})
    assert "[RESULTS_UNUSABLE]" in trvs("report", ".", status=2)


@pytest.mark.parametrize("bounds", [(0, 1), (0, 0), (0, 0.00037), (-0.3, 1), (0, 123456)])
def test_axis_ticks_span_both_bounds(bounds):
    ticks = compute_ticks(*bounds)
    assert 2 <= len(ticks) <= 7 and ticks[0] <= bounds[0] and ticks[-1] >= bounds[1]


def test_unreported_tokens_are_not_shown_as_zero(trvs, tmp_path):
    agent = ["sh", "-c", """echo '{"type": "usage", "usd": 1}'"""]
    output = trvs(
        "eval",
        make_multi_task_package(tmp_path / "e", 1),
        "--output=o",
        *SANDBOX_FLAGS,
        "--",
        *agent,
    )
    output += trvs("report", "o", "--html=-")
    (row,) = csv.DictReader(io.StringIO(trvs("report", "o", "--csv=-")))
    assert "$1.00" in output and "0 tokens" not in output and row["tokens"] == ""
