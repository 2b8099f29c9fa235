"""Suites of tasks, from a repository's history and from SWE-bench's rows."""

import json

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from support import commit_files, make_repo, run_git, write_files
from support.evals import (
    EPISODE_OPTIONS,
    PYTEST_COMMAND,
    get_refusal_code,
    read_directory_contents,
    run_script_episode,
)
from travis.traaviis.authoring import commit_mining, suite_builder, swebench
from travis.traaviis.from_repo import TaskRequest, init_from_repo
from travis.traaviis.sessions import EpisodeOptions
from travis.ui import trvs

CHECK = "for t in tests/*; do sh $t || exit 1; done"
ROW = {
    "instance_id": "o__calc-1",
    "base_commit": "0" * 40,
    "problem_statement": "Adding is wrong.\r\n\u2028é",
    "patch": "x",
    "test_patch": "",
    "FAIL_TO_PASS": '["a"]',
    "PASS_TO_PASS": "[]",
}


@pytest.fixture
def run_init(capsys, tmp_path):
    """Return a function that runs `trvs init` and returns (report or None, stderr)."""

    def run_command(*argv):
        sandbox_args = [] if EPISODE_OPTIONS.sandbox else ["--no-sandbox"]
        status = trvs.run_command_line(
            ["init", *map(str, argv), *sandbox_args, "--json", f"{tmp_path}/suite"]
        )
        out, err = capsys.readouterr()
        assert status == (0 if out else 2)
        return json.loads(out or "null"), err

    return run_command


def build_fix_files(name):
    return {name: "good", f"tests/{name}.sh": f"grep -q good {name}"}


def list_titles(entries):
    return [entry["name"].partition("-")[2] for entry in entries]


def test_history_suite_is_validated_and_resumable(run_init, tmp_path):
    repo = make_repo(tmp_path / "my repo", {"a": "bad", "b": "bad", "tests/0.sh": "true"})
    commit_files(
        repo,
        build_fix_files("a"),
        "Fix a\n\nIt was bad.\n\nSigned-off-by: test <test@example.invalid>",
    )
    commit_files(repo, {"c": "1", "tests/c.sh": "true"}, "Tidy")
    commit_files(repo, build_fix_files("b"), "Fix b")
    commit_files(repo, {"c": "2", "tests/c.sh": "false"}, "Break")
    history_args = ("--from-history", repo, "--test", CHECK, "--jobs", 3)
    first, _ = run_init(*history_args, "--limit", 1)
    assert (list_titles(first["tasks"]), list_titles(first["skipped"])) == (["fix-b"], ["break"])
    report, stderr = run_init(*history_args)
    assert list_titles(report["tasks"]) == ["fix-b", "fix-a"] and "fix-b" not in stderr
    assert [entry["code"] for entry in report["skipped"]] == ["FIX_FAILS", "TESTS_ALREADY_PASS"]
    name = report["tasks"][1]["name"]
    package, environment = (tmp_path / "suite" / k / name for k in ("packages", "environments"))
    task = json.loads((package / "task.json").read_bytes())
    assert task["instructions"]["objective"] == "Fix a\n\nIt was bad."
    assert "fix.patch" not in read_directory_contents(
        package
    ) and "tests/a.sh" in read_directory_contents(package / "hidden")
    options = EPISODE_OPTIONS._replace(readable_paths=(str(environment),))
    scripts = (f"git apply '{environment}/fix.patch'", "true", "echo good > b")
    assert [
        run_script_episode(package, script, options).receipt["reward"] for script in scripts
    ] == [
        1,
        0,
        0,
    ]
    assert "other options" in run_init("--from-history", repo, "--test", "true")[1]
    assert run_git(repo, "status", "--short") == ""


def test_merge_is_used_only_if_tests_and_fix_are_separate(tmp_path):
    repo = make_repo(tmp_path / "repo", {"a": "bad"})
    for name, steps in (
        ("a", [dict([item]) for item in build_fix_files("a").items()]),
        ("b", [build_fix_files("b")]),
    ):
        run_git(repo, "checkout", "-qb", name)
        for number, files in enumerate(steps):
            commit_files(repo, files, f"{name}{number}")
        run_git(repo, "checkout", "-q", "main")
        run_git(repo, "merge", "-q", "--no-ff", "-m", "Merge", name)
    commit_files(repo, {"README.md": "x", "tests/more.sh": "x"}, "Only tests and prose")
    settings = TaskRequest(repo, CHECK, "")
    objectives = sorted(
        source.request.objective for source in commit_mining.mine_commits(settings, "HEAD", 99)
    )
    assert objectives == ["a0\n\na1", "b0"]
    assert get_refusal_code(commit_mining.mine_commits, settings, "--all", 9) == "FIX_UNKNOWN"


def test_wrong_test_command_aborts_early_and_can_be_corrected(run_init, tmp_path, monkeypatch):
    monkeypatch.setattr(suite_builder, "_MAX_FAILURES_WITHOUT_SUCCESS", 2)
    repo = make_repo(tmp_path / "repo", {"0": ""})
    for name in "abc":
        commit_files(repo, build_fix_files(name))
    report, stderr = run_init("--from-history", repo, "--test", "no-such-tool", "--jobs", 1)
    assert report is None and "2 TESTS_CANNOT_RUN" in stderr and "not found" in stderr
    assert len(run_init("--from-history", repo, "--test", CHECK, "--limit", 1)[0]["tasks"]) == 1
    assert "does not take --fix" in run_init("--from-history", repo, "--test", "x", "--fix", "x")[1]


def test_flaky_failure_creates_no_task(tmp_path, capsys):
    repo = make_repo(tmp_path / "repo", {"a": "1"})
    commit_files(repo, {"a": "2"})
    fail_once_command = f"test -e {tmp_path}/ran || ! touch {tmp_path}/ran"
    task = ["--fix", "HEAD", "--test", fail_once_command, "--objective", "x", "--no-sandbox"]
    assert trvs.run_command_line(["init", "--from-repo", str(repo), *task, f"{tmp_path}/env"]) == 2
    assert "TESTS_ALREADY_PASS" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("runs", "required"),
    [
        (["FFP", "PPP", "PPP", "FPP"], ["t::0", "t::2"]),
        (["FFP", "PPP", "PFP", "FFP"], ["t::0", "t::2"]),
        (["FPP", "PPP", "PPP", "PFP"], "TESTS_ALREADY_PASS"),
        (["FFF", "SSS", "SSS", "FFF"], "FIX_FAILS"),
    ],
)
def test_only_stable_tests_are_required(tmp_path, runs, required):
    """`runs` has the outcomes without the fix, twice with it, and without it again."""
    elements_by_outcome = {"P": "", "F": "<failure/>", "S": "<skipped/>"}
    for number, run in enumerate(runs):
        cases = (
            f'<testcase classname="t" name="{n}">{elements_by_outcome[m]}</testcase>'
            for n, m in enumerate(run)
        )
        write_files(tmp_path / "runs", {str(number): f"<s>{''.join(cases)}</s>"})
    test = f'mv "$(ls {tmp_path}/runs/* | head -1)" $TRVS_JUNIT_DIR/r.xml'
    test += "; ! grep -q failure $TRVS_JUNIT_DIR/r.xml"
    repo = make_repo(tmp_path / "repo", {"a": "1"})
    request = TaskRequest(repo, test, "x", commit_files(repo, {"a": "2"}))
    code = get_refusal_code(
        trio.run, init_from_repo, request, tmp_path / "env", EpisodeOptions(sandbox=False)
    )
    plan = code or json.loads((tmp_path / "env/task.json").read_bytes())["test_plan"]
    assert (code or plan["must_pass"]) == required
    assert code or plan["allowed_exit_codes"] == [0, 1]


def test_swebench_task_requires_only_listed_tests(run_init, tmp_path):
    old = "from calc import *\ndef test_same(): assert same(1) == 1\n"
    old += "def test_unlisted(): assert same(2) == 2\n"
    broken = "def add(a, b): return a - b\ndef same(a): return a\n"
    repo = make_repo(tmp_path / "r", {"calc.py": broken, "test_a.py": old, "test_b.py": "0/0"})
    base = run_git(repo, "rev-parse", "HEAD")
    commit_files(repo, {"calc.py": broken.replace("-", "+")})
    new = "def test_add(): assert add(1, 2) == int(open('sum').read())\n"
    commit_files(repo, {"test_a.py": old + new, "sum": "3\n"})
    row = ROW | {
        "base_commit": base,
        "patch": run_git(repo, "diff", base, "HEAD^"),
        "test_patch": run_git(repo, "diff", "HEAD^", "HEAD") + "\n",
        "FAIL_TO_PASS": '["test_a.py::test_add"]',
        "PASS_TO_PASS": ["test_a.py::test_same"],
    }
    others = [ROW | {"instance_id": "other"}, row | {"instance_id": "junk", "patch": "junk"}]
    (tmp_path / "rows").write_text("".join(json.dumps(one) + "\n" for one in (*others, row)))
    objects = read_directory_contents(repo / ".git/objects")
    argv = (
        "--from-swebench",
        tmp_path / "rows",
        "--repo",
        repo,
        "--test",
        PYTEST_COMMAND + " {tests}",
    )
    report, stderr = run_init(*argv)
    assert "Skipped 1 row" in stderr and "do not apply" in report["skipped"][0]["message"]
    (task,) = report["tasks"]
    assert (task["hidden_files"], task["named_tests"]) == (["sum", "test_a.py"], 2)
    package = tmp_path / "suite/packages/o__calc-1"
    plan = json.loads((package / "task.json").read_bytes())["test_plan"]
    assert plan["command"] == f"{PYTEST_COMMAND} test_a.py"
    fix = "sed -i.old 's/-/+/; s/return a$/return {}/' calc.py"
    assert [run_script_episode(package, fix.format(n)).receipt["reward"] for n in (1, 2)] == [1, 0]
    assert read_directory_contents(repo / ".git/objects") == objects


@pytest.mark.parametrize(
    ("listed", "reported"),
    [
        ("tests/test_a.py::C::test_x[a/b.py::c]", "tests.test_a.C::test_x[a/b.py::c]"),
        ("tests/test_a.py::test_x[one", "tests.test_a::test_x[one two]"),
        ("tests/test_a.py::test_x", "test_a::test_x"),
        ("test_x (a.tests.C)", "tests.a.tests.C::test_x"),
        ("test_x (a.tests.C.test_x)", "a.tests.C::test_x"),
        ("test_y", "a.b::test_y"),
    ],
)
def test_listed_name_matches_only_its_test(listed, reported):
    fields = {key.lower(): value for key, value in ROW.items()}
    row = swebench.Row(**fields | {"fail_to_pass": [listed], "pass_to_pass": []})
    others = ["tests.my_test_a::test_x", "tests.test_a::test_xy"]
    assert swebench.filter_required_tests(row, [*others, reported]) == [reported]
    assert get_refusal_code(swebench.filter_required_tests, row, others) == "FIX_FAILS"


def test_row_formats_are_equivalent(tmp_path):
    line, file = json.dumps(ROW, ensure_ascii=False), tmp_path / "rows"
    file.write_text(line)
    (clean,) = swebench.read_rows(file)
    assert (clean.problem_statement, clean.fail_to_pass) == (ROW["problem_statement"], ["a"])
    for text in (f"\ufeff\r\n{line} \r\n\r\n{line}\r\n", json.dumps([ROW], indent=2)):
        file.write_text(text)
        assert swebench.read_rows(file) == [clean]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("[", "line 2: Expected `object`"),
        (json.dumps(ROW | {"instance_id": "../x"}), "instance_id"),
        (json.dumps(ROW | {"base_commit": "--all"}), "base_commit"),
        (json.dumps(ROW | {"FAIL_TO_PASS": "a, b"}), "FAIL_TO_PASS must be"),
        (json.dumps(ROW | {"patch": "y"}), "duplicate instance_id"),
        ('{"instance_id": "a"}', "missing required field `base_commit`"),
    ],
)
def test_invalid_row_is_reported_before_running_tests(run_init, tmp_path, second, cause):
    (tmp_path / "rows").write_text(f"{json.dumps(ROW)}\n{second}")
    _, stderr = run_init("--from-swebench", tmp_path / "rows", "--repo", tmp_path, "--test", "true")
    assert "line 2" in stderr and cause in stderr and not (tmp_path / "suite").exists()


_VALUES = st.recursive(st.none() | st.floats() | st.text('a[]"0\ud800\n'), st.lists, max_leaves=3)


@settings(max_examples=40)
@given(st.dictionaries(st.sampled_from(list(ROW)), _VALUES, max_size=2))
def test_arbitrary_row_raises_only_rows_malformed(tmp_path_factory, changes):
    (file := tmp_path_factory.getbasetemp() / "any-rows").write_text(json.dumps(ROW | changes))
    assert get_refusal_code(swebench.read_rows, file) in (None, "ROWS_MALFORMED")
