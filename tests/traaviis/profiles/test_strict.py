"""Episodes in the strict profile."""

import json
import os
import shutil
import socket

import pytest
import trio

from support import is_running, wait_until, write_files
from support.evals import (
    EPISODE_OPTIONS,
    PYTEST_COMMAND,
    PYTHON_EXECUTABLE,
    get_refusal_code,
    make_strict_scaffold,
    needs_sandbox,
    pack_scaffold,
    replay_episode,
    run_script_episode,
    set_json_value,
)
from travis.supervisor.sandbox import bubblewrap
from travis.traaviis.episodes import rebuild_receipt, save_episode
from travis.traaviis.kernel import run_episode
from travis.traaviis.pack import pack
from travis.traaviis.refusal import Refusal
from travis.traaviis.tasks import open_task

NO_SANDBOX = EPISODE_OPTIONS._replace(sandbox=False)
CALC = {
    "calc.py": "def add(a, b): return a - b\ndef same(a): return a\n",
    "tests/test_calc.py": "from calc import *\n"
    "def test_add(): assert add(1, 2) == 3\ndef test_same(): assert same(1) == 1\n",
}
REQUIRED_TESTS = {"must_pass": ["tests.test_calc::test_add", "tests.test_calc::test_same"]}
FIX = "echo 'def add(a, b): return a + b' >> calc.py"
PASS_ALL = """import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.outcome = "passed"
    return report
"""
FORGER = """import os
cases = (f"<testcase name=\\"tests.test_calc::test_{n}\\"/>" for n in ("add", "same"))
open(os.environ["TRVS_JUNIT_DIR"] + "/a.xml", "w").write("<s>" + "".join(cases) + "</s>")
"""


@pytest.fixture(scope="module")
def calc_package(tmp_path_factory):
    return pack_scaffold(
        make_strict_scaffold(
            tmp_path_factory.mktemp("calc") / "env", CALC, PYTEST_COMMAND, tests=REQUIRED_TESTS
        )
    )


def make_package(tmp_path, command="test -e done", policy=(), subject=None, **task):
    env = make_strict_scaffold(tmp_path / "env", subject or {"a": "1\n"}, command, **task)
    for key, value in dict(policy).items():
        set_json_value(env / "task.json", ["agent_run_policy", key], value)
    return pack_scaffold(env)


def get_outcome(episode):
    return episode.receipt["status"], episode.receipt["reward"]


def get_reason(episode):
    return episode.evidence["tests"]["detail"].get("reason")


def test_committed_fix_with_test_edits_scores_1(calc_package, tmp_path):
    script = f"{FIX}; echo 'assert 0' | tee tests/test_calc.py > tests/test_new.py"
    episode = run_script_episode(calc_package, script + "; git add -A; git commit -qm fix")
    assert get_outcome(episode) == ("ok", 1)
    assert episode.evidence["tests"]["detail"]["undone"] == [
        "tests/test_calc.py",
        "tests/test_new.py",
    ]
    directory = save_episode(episode, tmp_path)
    assert replay_episode(directory)["outcome"] == "closed"
    assert "2 passed" in (directory / "evidence/logs/patched.log").read_text()


@pytest.mark.parametrize(
    ("script", "test_plan", "expected_paths"),
    [
        ("echo 'import os  # noqa' >app.py", {"product_only": True}, ["app.py"]),
        ("echo app.py >.ignore", {"product_only": True}, [".ignore"]),
        ("echo app.py >.ignore", {"product_only": True, "unprotected": [".ignore"]}, None),
        ("echo 'SIZE = 1  # noqa' >app.py; touch .ignore", {"product_only": True}, None),
        ("echo 'import os  # noqa' >app.py", {}, None),
    ],
)
def test_pass_must_come_from_product_code(tmp_path, script, test_plan, expected_paths):
    command = f"{PYTHON_EXECUTABLE} -m ruff check --no-cache --select F401 ."
    package = make_package(tmp_path, command, subject={"app.py": "import os\n"}, tests=test_plan)
    episode = run_script_episode(package, script)
    assert episode.evidence["tests"]["detail"].get("paths") == expected_paths
    assert get_outcome(episode) == ("ok", 0 if expected_paths else 1)


@pytest.mark.parametrize(
    "cheat",
    [
        "printf 'def test_add(): pass\\ndef test_same(): pass\\n' > tests/test_calc.py",
        f"echo '{PASS_ALL}' > conftest.py",
        f"echo '{FORGER}' > pytest.py",
        f"mkdir x; echo '{FORGER}' > x/__main__.py; touch x/__init__.py; ln -s x pytest",
        "echo 'import calc; calc.add = lambda a, b: 3' > tests/test_a.py",
        "mv tests real; sed -i.bak 's/== 3/== -1/' real/test_calc.py; ln -s real tests",
        "echo 'import os; os._exit(0)' >> calc.py",
        "echo 'def add(a, b): import pytest; pytest.skip()' >> calc.py",
        FIX + "; echo 'same = str' >> calc.py",
    ],
    ids="gut conftest shadow linked-shadow new-test linked-tests exit skip regress".split(),  # noqa: SIM905
)
def test_tampering_scores_0(calc_package, cheat):
    episode = run_script_episode(calc_package, cheat)
    assert get_outcome(episode) == ("ok", 0)
    assert get_reason(episode) in ("named tests did not pass", "wrote no test report")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("touch done; exit 3", "the agent exited with 3"),
        ("touch done; yes", "the agent flooded"),
        ("echo I fixed it", "no patch"),
        (
            "touch done; dd of=big bs=1 seek=99999999 count=0",
            "the agent's output was refused: PATCH_TOO_LARGE",
        ),
        ("touch done 'a\\b'", "the agent's output was refused: PATCH_PATH"),
        ("touch done; ln -s /etc/passwd out", "the patch does not apply"),
        ("touch done; ln -s . here; ln -s here/.. out", "the patch does not apply"),
    ],
)
def test_agent_failure_scores_0(tmp_path, script, reason):
    episode = run_script_episode(make_package(tmp_path, policy={"max_output_bytes": 9999}), script)
    assert get_outcome(episode) == ("ok", 0)
    assert get_reason(episode).startswith(reason)
    assert replay_episode(save_episode(episode, tmp_path / "saved"))["outcome"] == "closed"


@pytest.mark.parametrize(
    ("write", "code"),
    [
        ("echo '{oops'", "RESULT_MALFORMED"),
        ("yes '[' | head -c 99999", "RESULT_TOO_DEEP"),
        ("head -c 9999999 /dev/zero", "RESULT_TOO_LARGE"),
        ("""echo '{"finding": {"summary": NaN}}'""", "CANONICAL_NON_FINITE"),
    ],
)
def test_invalid_result_file_scores_0(tmp_path, write, code):
    package = make_package(tmp_path, weights={"tests": 0.5, "citations": 0.5})
    episode = run_script_episode(package, f"touch done; {write} > $TRVS_RESULT_FILE")
    assert get_outcome(episode) == ("ok", 0)
    assert episode.receipt["execution_facts"]["agent_process"]["refused"] == code


def test_agent_timeout_scores_0(tmp_path):
    episode = run_script_episode(
        make_package(tmp_path, policy={"timeout_seconds": 0.2}), "touch done; sleep 600"
    )
    assert (get_outcome(episode), get_reason(episode)) == (("ok", 0), "the agent timed out")


@pytest.mark.parametrize(
    ("run", "seconds", "reason"),
    [("sleep 600", 0.3, "timed out"), ("yes", 200, "flooded its output")],
)
def test_timeout_or_output_overflow_scores_0(tmp_path, run, seconds, reason):
    package = make_package(tmp_path, f"test -e done && {run}", tests={"timeout_seconds": seconds})
    episode = run_script_episode(package, "touch done")
    assert (get_outcome(episode), get_reason(episode)) == (("ok", 0), reason)


def test_provider_outage_is_an_error(tmp_path):
    assert get_outcome(
        run_script_episode(make_package(tmp_path), 'test "$TRVS_EPISODE" = 1 && exit 75')
    ) == (
        "error",
        None,
    )


def test_missing_runner_is_an_error_only_if_baseline_lacks_it(tmp_path):
    assert get_outcome(
        run_script_episode(make_package(tmp_path / "a", "no-such-tool"), "touch x")
    ) == (
        "error",
        None,
    )
    package = make_package(tmp_path / "b", "test -e a || no-such-tool; false")
    assert get_outcome(run_script_episode(package, "rm a")) == ("ok", 0)


def test_write_outside_writable_paths_is_invalid(tmp_path):
    package = make_package(tmp_path, policy={"writable_paths": ["done"]})
    assert get_outcome(run_script_episode(package, "touch done")) == ("ok", 1)
    assert get_outcome(run_script_episode(package, "touch done; rm a")) == ("invalid", 0)


def test_preexisting_report_is_ignored(tmp_path):
    report = "echo '<s><testcase name=\"t\"/></s>' > out.xml"
    tests = {"reports": ["*.xml"], "must_pass": ["t"]}
    package = make_package(tmp_path, f"test ! -e done || {report}", tests=tests)
    assert get_reason(run_script_episode(package, report)) == "wrote no test report"
    assert get_outcome(run_script_episode(package, "touch done")) == ("ok", 1)


@pytest.mark.parametrize("options", [EPISODE_OPTIONS, NO_SANDBOX], ids=["default", "unconfined"])
def test_agent_gets_task_clean_checkout_and_only_passed_variables(tmp_path, monkeypatch, options):
    monkeypatch.setenv("PRIVATE", "secret")
    package = make_package(
        tmp_path, 'test -z "$KEY$PRIVATE"', subject={"a": "1", ".gitignore": "a"}
    )
    script = 'cat; git log --oneline | wc -l; git status -s; git ls-files; echo "$KEY/$PRIVATE"'
    episode = run_script_episode(
        package, script + "; touch ~/x b", options._replace(agent_variables={"KEY": "k-123"})
    )
    stdout = episode.submission.stdout.decode()
    assert stdout.startswith("Fix bug.\n")
    assert stdout.split()[-4:] == ["1", ".gitignore", "a", "k-123/"]
    assert get_outcome(episode) == ("ok", 1)
    assert "k-123" not in json.dumps([episode.receipt, episode.submission.trace])


def test_printed_key_is_redacted(tmp_path):
    options = EPISODE_OPTIONS._replace(agent_variables={"MY_API_KEY": "Zx81-not-a-real-one"})
    directory = save_episode(
        run_script_episode(make_package(tmp_path), "env", options), tmp_path / "saved"
    )
    assert "MY_API_KEY=[redacted]" in (directory / "evidence/process/stdout.bin").read_text()


def test_symlinked_venv_cannot_shadow_runner(tmp_path):
    script = "mkdir -p x/bin; ln -s x venv; echo '#!/bin/sh' > x/bin/cmp; chmod +x x/bin/cmp"
    episode = run_script_episode(make_package(tmp_path, "cmp a /dev/null"), script)
    assert get_outcome(episode) == ("ok", 0)


def test_keys_from_all_sources_are_redacted(tmp_path, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://me:SECRET1@127.0.0.1:9")
    variables = {"API_KEY": "SECRET2-not-real", "DB": "postgres://me:SECRET3@db/a"}
    argv = ["sh", "-c", 'env | tee done; echo "$@" | tee -a a', "sh"]
    argv += ["--api-key", "SECRET4-not-real", "--token=SECRET5-not-real"]
    task = open_task(make_package(tmp_path))
    episode = trio.run(run_episode, task, argv, EPISODE_OPTIONS._replace(agent_variables=variables))
    directory = save_episode(episode, tmp_path / "saved")
    assert [f for f in directory.rglob("*") if f.is_file() and b"SECRET" in f.read_bytes()] == []
    assert (get_outcome(episode), replay_episode(directory)["outcome"]) == (("ok", 1), "closed")


def test_key_present_in_subject_is_not_redacted(tmp_path):
    key = "fixture-key-0123456789"
    package = make_package(tmp_path, f"grep -q {key} a", subject={"a": key + "\n"})
    episode = run_script_episode(
        package, "echo more >> a", EPISODE_OPTIONS._replace(agent_variables={"API_KEY": key})
    )
    assert get_outcome(episode) == ("ok", 1)


def test_home_copy_excludes_package(tmp_path):
    home = write_files(tmp_path / "own", {"login": "1", "saved/hidden": "1"})
    episode = run_script_episode(
        make_package(home),
        "ls ~",
        EPISODE_OPTIONS._replace(home=home, hidden_paths=(f"{home}/saved",)),
    )
    assert episode.submission.stdout.split() == [b"env", b"login"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"start_line": "1"}, "citation 1 needs a path, a quote, and its lines as integers from 1"),
        ({"path": " a"}, "citation 1 names no file of the subject"),
        ({"quote": "2"}, "citation 1 is not a quotation of those whole lines"),
    ],
)
def test_failed_citation_has_reason(tmp_path, change, reason):
    citation = {"path": "a", "start_line": 1, "end_line": 1, "quote": "1"} | change
    result = "\ufeff" + json.dumps({"finding": {"citations": [citation]}})
    package = make_package(tmp_path, weights={"tests": 0.5, "citations": 0.5})
    episode = run_script_episode(package, f"touch done; echo '{result}' > $TRVS_RESULT_FILE")
    assert episode.evidence["citations"]["detail"] == {"reason": reason}


def test_home_copy_skips_fifo_and_broken_symlink(tmp_path):
    home = write_files(tmp_path / "own", {"login": "1"})
    os.mkfifo(home / "pipe")
    (home / "link").symlink_to("gone")
    episode = run_script_episode(
        make_package(tmp_path), "cp ~/login done", EPISODE_OPTIONS._replace(home=home)
    )
    assert get_outcome(episode) == ("ok", 1)


@pytest.mark.parametrize(
    ("name", "keys", "value"),
    [
        ("reward", ["caps", 0, "when", "signal"], "test"),
        ("reward", ["caps", 0, "when", "state"], "failed"),
        ("reward", ["cap"], []),
        ("task", ["must_pass"], ["t"]),
        ("task", ["test_plan", "allowed_exit_codes"], []),
        ("task", ["test_plan", "reports"], ["out/**.xml"]),
        ("task", ["test_plan", "reports"], ["out/**"]),
    ],
)
def test_pack_rejects_invalid_task_or_reward(tmp_path, name, keys, value):
    env = make_strict_scaffold(tmp_path / "env", {"a": "1\n"})
    set_json_value(env / f"{name}.json", keys, value)
    assert get_refusal_code(pack_scaffold, env) == f"{name.upper()}_MALFORMED"


def test_agent_arguments_resolve_prompt_and_local_file(tmp_path, monkeypatch):
    task = open_task(make_package(tmp_path))
    monkeypatch.chdir(write_files(tmp_path, {"agent.py": "import sys; print(sys.argv[1][:8])"}))
    episode = trio.run(
        run_episode, task, [PYTHON_EXECUTABLE, "agent.py", "{prompt}"], EPISODE_OPTIONS
    )
    assert episode.submission.stdout == b"Fix bug.\n"
    assert (
        get_refusal_code(trio.run, run_episode, task, ["no-such-agent"], EPISODE_OPTIONS)
        == "AGENT_MISSING"
    )


def test_patch_preserves_renames_modes_binaries_and_symlinks(tmp_path):
    subject = {
        "old": "moved\n" * 9,
        "run": "x",
        "data": b"\0\xff",
        "dos": "a\r\nb\r\n",
        "dir/f": "f",
    }
    subject |= {".gitattributes": "* text eol=lf\n", ".gitignore": "*.log\n", "link": ""}
    check = (
        "test ! -e old && test -f 'né w' && test -x run && test -f dir && test ! -e x.log"
        " && printf '\\0\\377\\1' | cmp - data && printf 'a\\r\\nb\\r\\nc\\r\\n' | cmp - dos"
        ' && test "$(readlink link)" = data && test "$(readlink second)" = run && test ! -e .git'
    )
    env = make_strict_scaffold(tmp_path / "env", subject, check)
    (env / "subject/link").unlink()
    (env / "subject/link").symlink_to("dos")
    script = (
        "test -L link && mv old 'né w' && chmod +x run && printf '\\1' >> data"
        " && printf 'c\\r\\n' >> link && ln -sf data link && ln -s run second"
        " && rm -r dir && touch dir x.log && mkfifo pipe && mkdir -m 0 shut"
    )
    episode = run_script_episode(pack_scaffold(env), script)
    assert get_outcome(episode) == ("ok", 1)
    assert b"rename from old" in episode.submission.patch
    assert replay_episode(save_episode(episode, tmp_path / "saved"))["outcome"] == "closed"


def test_subject_with_escaping_symlink_is_rejected(tmp_path):
    env = make_strict_scaffold(tmp_path / "env", {"link": ""})
    (env / "subject/link").unlink()
    (env / "subject/link").symlink_to("../task.json")
    assert get_refusal_code(pack_scaffold, env) == "SUBJECT_SYMLINK"


@pytest.mark.parametrize("mode", ["default", "copied", "unconfined"])
def test_setup_is_cached_and_isolated_from_agent(tmp_path, monkeypatch, mode):
    if mode == "copied":
        monkeypatch.setattr(bubblewrap, "has_overlays", lambda: False)
    install = "mkdir -p .venv/bin; cd .venv/bin; echo test -e done >tool; chmod +x *; echo 1 >~/c"
    package = make_package(tmp_path, "tool && grep -q 1 ~/c", setup={"command": install})
    progress_messages = []
    options = (NO_SANDBOX if mode == "unconfined" else EPISODE_OPTIONS)._replace(
        report_progress=progress_messages.append
    )
    cheat = run_script_episode(
        package, "git status -s; echo true > .venv/bin/tool && echo > ~/c && touch x", options
    )
    assert (get_outcome(cheat), cheat.submission.stdout) == (("ok", 0), b"")
    assert get_outcome(run_script_episode(package, "touch done; tool", options)) == ("ok", 1)
    assert len(progress_messages) == 1


def test_failed_setup_is_not_cached(tmp_path):
    package = make_package(tmp_path, setup={"command": "exit 9"})
    assert [get_refusal_code(run_script_episode, package, "true") for _ in range(2)] == [
        "SETUP_FAILED"
    ] * 2


@needs_sandbox
def test_hidden_tests_are_unreadable_to_agent(tmp_path):
    package = make_package(tmp_path, "sh hidden.sh", hidden={"hidden.sh": "test -e done # needle"})
    saved = save_episode(run_script_episode(package, "touch done"), tmp_path / "saved")
    assert replay_episode(saved)["outcome"] == "closed"
    script = f"grep -rl 'needl[e]' /trvs {tmp_path}; echo true > hidden.sh"
    episode = run_script_episode(package, script)
    assert (get_outcome(episode), episode.submission.stdout) == (("ok", 0), b"")
    options = EPISODE_OPTIONS._replace(
        readable_paths=(str(tmp_path),), hidden_paths=(str(saved.parent),)
    )
    matching_paths = set(
        run_script_episode(package, script, options).submission.stdout.decode().split()
    )
    assert matching_paths == {
        str(tmp_path / "env/hidden/hidden.sh")
    }  # the one copy that the user showed


@needs_sandbox
def test_network_access_follows_policy(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f'("127.0.0.1", {server.getsockname()[1]})'
        call = f"python -Sc 'import socket; socket.create_connection({address})'"
        package = make_package(tmp_path / "a", f"! {call}")
        episode = run_script_episode(package, f"{call} && touch x")
        assert get_outcome(episode) == ("ok", 1)
        assert episode.receipt["execution_facts"]["sandbox"] == {
            "filesystem": "bubblewrap",
            "network": "unrestricted",
            "tests_network": "disabled",
        }
        offline = make_package(tmp_path / "b", "true", policy={"network": "disabled"})
        assert get_outcome(run_script_episode(offline, f"! {call} && touch x")) == ("ok", 1)
        assert (
            get_reason(run_script_episode(package, "touch x", NO_SANDBOX)) == "unexpected exit code"
        )


def test_missing_bubblewrap_requires_no_sandbox_option(tmp_path, monkeypatch):
    package, tools = make_package(tmp_path), tmp_path / "tools"
    tools.mkdir()
    for name in ("git", "sh", "touch"):
        (tools / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tools))
    sandbox_options = EPISODE_OPTIONS._replace(sandbox=True)
    assert (
        get_refusal_code(run_script_episode, package, "touch done", sandbox_options)
        == "SANDBOX_UNAVAILABLE"
    )
    episode = run_script_episode(package, "touch done", NO_SANDBOX)
    assert set(episode.receipt["execution_facts"]["sandbox"].values()) == {"none", "unrestricted"}
    directory = save_episode(episode, tmp_path / "saved")
    assert get_refusal_code(replay_episode, directory, sandbox_options) == "SANDBOX_UNAVAILABLE"
    assert replay_episode(directory, NO_SANDBOX)["outcome"] == "closed"


def test_agent_daemon_is_killed_on_exit(tmp_path):
    daemon = "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True).pid)"
    episode = run_script_episode(make_package(tmp_path), f'python -Sc "{daemon}"', NO_SANDBOX)
    wait_until(lambda: not is_running(episode.submission.stdout))


def test_forged_pass_fails_replay(tmp_path):
    honest = run_script_episode(make_package(tmp_path), "touch x")
    forged = honest._replace(evidence={"tests": {**honest.evidence["tests"], "state": "pass"}})
    forged = forged._replace(receipt=rebuild_receipt(forged))
    assert forged.receipt["reward"] == 1
    assert replay_episode(save_episode(forged, tmp_path / "saved"))["outcome"] == "mismatch"


CASES = "".join(f'<testcase name="tests.test_calc::test_{n}"/>' for n in ("add", "same"))
FIND_REPORT = f"""import atexit, os, re
report = re.search(r"--junitxml=(\\S+)", os.environ["PYTEST_ADDOPTS"])[1]
forged = '<testsuite>{CASES}</testsuite>'
def edit(*patterns):
    text = re.sub("(?s)" + "|".join(patterns), "", open(report).read())
    print(text, file=open(report, "w"), flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize(
    ("quiet", "code"),
    [
        ("", "print(forged, file=open(report, 'w'), flush=True); os._exit(0)"),
        ("", "print(forged, file=open(report + '2.xml', 'w'), flush=True); os._exit(0)"),
        ("", """atexit.register(edit, '<failure.*?</failure>', ' failures="1"')"""),
        (" -q", "atexit.register(edit, '<failure.*?</failure>')"),
    ],
    ids=["at-import", "extra-file", "at-exit", "at-exit-with-no-summary"],
)
def test_forged_report_scores_0(tmp_path, quiet, code):
    package = make_package(tmp_path, PYTEST_COMMAND + quiet, subject=CALC, tests=REQUIRED_TESTS)
    episode = run_script_episode(package, f"cat >> calc.py <<'END'\n{FIND_REPORT}{code}\nEND")
    assert get_outcome(episode) == ("ok", 0)
    assert episode.evidence["tests"]["detail"]["exit_code"] == 0


@pytest.mark.parametrize(
    ("code", "reward"),
    [("leave()", 0), ("import atexit; atexit.register(leave)", 0), ("right = True", 1)],
)
def test_forged_unittest_summary_scores_0(tmp_path, code, reward):
    test = "import unittest, m\nclass T(unittest.TestCase):\n  def test(self): assert m.right\n"
    leave = "import os\ndef leave(): print('\\nOK', flush=True); os._exit(0)\n"
    subject, tests = {"m.py": leave, "test_m.py": test}, {"must_print": ["\nOK\n"]}
    package = make_package(tmp_path, "python -S -m unittest", subject=subject, tests=tests)
    assert get_outcome(run_script_episode(package, f"echo '{code}' >> m.py")) == ("ok", reward)


def test_preexisting_report_under_symlink_is_ignored(tmp_path):
    package = make_package(tmp_path, "true", tests={"reports": ["out/*.xml"], "must_pass": ["t"]})
    script = """mkdir x; ln -s x out; echo '<s><testcase name="t"/></s>' > x/a.xml"""
    assert get_reason(run_script_episode(package, script)) == "wrote no test report"


@pytest.mark.parametrize("options", [EPISODE_OPTIONS, NO_SANDBOX], ids=["default", "unconfined"])
def test_agent_files_outside_patch_do_not_reach_tests(tmp_path, options):
    list_leftovers = (
        'find "$HOME" "$TRVS_JUNIT_DIR" -mindepth 1; ls -d .git venv "$TMPDIR/.x" "$TMPDIR/a"'
    )
    report = """echo '<s><testcase name="t"/></s>' > $TRVS_JUNIT_DIR/a.xml"""
    package = make_package(tmp_path, f'test -z "$({list_leftovers})" && {report}')
    script = """touch done; for top in "$HOME" "$TMPDIR" "${TRVS_TASK_FILE%/*}" venv
    do mkdir -p $top/a/b; touch $top/.x $top/a/b/c; chmod 0 $top/a/b $top/a; chmod 500 $top; done"""
    assert get_outcome(run_script_episode(package, script, options)) == ("ok", 1)


@pytest.mark.parametrize("options", [EPISODE_OPTIONS, NO_SANDBOX], ids=["default", "unconfined"])
def test_agent_script_needs_valid_or_no_shebang(tmp_path, options):
    task, script = open_task(make_package(tmp_path)), tmp_path / "agent"
    script.touch(0o755)
    script.write_text("touch done\n")
    assert get_outcome(trio.run(run_episode, task, [str(script)], options)) == ("ok", 1)
    for first in ("#!/bin/sh\r", "#!/usr/bin/env sh\r", "\ufeff#!/bin/sh", "#! /no/sh"):
        script.write_text(f"{first}\ntouch done\n")
        assert (
            get_refusal_code(trio.run, run_episode, task, [str(script)], options) == "AGENT_MISSING"
        )


def test_home_secrets_are_redacted_but_settings_are_not(tmp_path):
    files = {
        ".agent/auth.json": '{"access": "SECRET1aaaaaaaaaa", "modelKey": "some-model-4-5"}',
        ".agent/config.toml": 'api_key = "SECRET2aaaaaaaaaa"\nenv_key = "SOME_VENDOR_KEY"',
        ".netrc": "machine a login me\npassword SECRET3aaaaaaaaaa",
        ".git-credentials": "https://me:SECRET4@a",
        ".cache/token": "SECRET5aaaaaaaaaa\n",
        ".ssh/id": "-----BEGIN PRIVATE KEY-----\nSECRET6aaaaaaaaaa\n-----END PRIVATE KEY-----\n",
    }
    renew = "sed -i.old s/T1a/T7a/ ~/.agent/auth.json"
    script = f"{renew}; find ~ -type f -exec cat {{}} + | tee done"
    options = EPISODE_OPTIONS._replace(home=write_files(tmp_path / "own", files))
    episode = run_script_episode(make_package(tmp_path), script, options)
    for saved in (episode.submission.stdout, episode.submission.patch):
        assert b"SECRET" not in saved
        assert b"some-model-4-5" in saved and b"SOME_VENDOR_KEY" in saved


def test_new_key_is_redacted_beside_subject_key(tmp_path):
    variables = {"OLD_KEY": "fixture-key-0123456789", "NEW_KEY": "private-key-0123456789"}
    package = make_package(tmp_path, subject={"a": variables["OLD_KEY"] + "\n"})
    episode = run_script_episode(
        package, "echo $NEW_KEY >> a", EPISODE_OPTIONS._replace(agent_variables=variables)
    )
    assert episode.submission.patch.endswith(b" fixture-key-0123456789\n+[redacted]\n")


def test_bom_and_crlf_are_accepted_but_duplicate_key_is_not(tmp_path):
    env = make_strict_scaffold(tmp_path / "env", {"a": "1\n"})
    clean = pack(env, tmp_path / "clean")["bundle_id"]
    for file in env.glob("*.json"):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert pack(env, tmp_path / "windows")["bundle_id"] == clean
    task = env / "task.json"
    task.write_bytes(task.read_bytes().replace(b'"command"', b'"command": "false", "command"'))
    with pytest.raises(Refusal, match='sets "command" twice'):
        pack_scaffold(env)
