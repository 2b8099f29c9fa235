"""Episodes in the classic profile, where they differ from TRAAVIIS."""

import json
import shlex

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support import is_running, make_repo, run_git, wait_until, write_files
from support.evals import (
    get_refusal_code,
    make_classic_scaffold,
    needs_sandbox,
    pack_scaffold,
    replay_episode,
    run_script_episode,
    set_json_value,
)
from travis.traaviis.episodes import save_episode
from travis.traaviis.profiles.classic import patch_normalizer
from travis.traaviis.profiles.classic.patch_applier import apply_classic_patch

EDIT = "printf -- '--- a/f\\n+++ b/f\\n@@ -1 +1 @@\\n-a\\n+b\\n' > candidate.patch"


def make_package(tmp_path, check="pass", policy=()):
    return pack_scaffold(make_classic_scaffold(tmp_path / "env", {"f": "a\n"}, check, policy))


@pytest.mark.parametrize("context", ["-U0", "-U3"])
def test_git_diff_result_matches_git_apply(tmp_path, context):
    before = {"f": "a\nb\nc\n", "bare": "x", "empty": "", "old": "1\n2\n3\n", "gone": "g\n"}
    after = {"f": "t\na\ni\nb\nc", "bare": "x\n", "empty": "e\n", "new é": "1\n2\n3\n", "d/n": ""}
    repo = make_repo(tmp_path / "repo", before)
    run_git(repo, "rm", "-q", "old", "gone")
    run_git(write_files(repo, after), "add", "-A")
    run_git(repo, "diff", "--cached", context, f"--output={tmp_path}/candidate.patch")
    package = pack_scaffold(make_classic_scaffold(tmp_path / "env", before))
    episode = run_script_episode(package, f"cp {shlex.quote(str(tmp_path))}/candidate.patch .")
    applied = apply_classic_patch(episode.submission.patch, episode.task.subject.read)
    assert applied == {"old": None, "gone": None, **{p: t.encode() for p, t in after.items()}}
    assert episode.receipt["reward"] == 1


texts = st.none() | st.text("ab\n\n", max_size=8).map(str.encode)


@given(texts, texts)
@example(b"", b"\n")
@settings(max_examples=500)
def test_formatted_diff_round_trips(before, after):
    if before != after:
        assert apply_classic_patch(
            patch_normalizer.format_file_diff("f", before, after), {"f": before}.get
        ) == {"f": after}


def test_applier_handles_empty_file_and_insertion_past_end():
    files = {"e": b"", "f": b"a\n"}
    assert apply_classic_patch(b"--- a/e\n+++ b/e\n@@ -1,0 +1 @@\n+q\n", files.get) == {"e": b"q\n"}
    assert apply_classic_patch(b"--- a/f\n+++ b/f\n@@ -9,0 +1 @@\n+q\n", files.get) == {
        "f": b"a\nq\n"
    }


def test_mode_change_is_not_a_write_violation(tmp_path):
    package = make_package(tmp_path, policy={"writable_paths": ["*.patch"]})
    assert run_script_episode(package, f"{EDIT}; chmod 700 f").receipt["reward"] == 1


def test_unsupported_patch_is_not_partially_applied(tmp_path):
    link = "diff --git a/l b/l\nnew file mode 120000\n--- /dev/null\n+++ b/l\n@@ -0,0 +1 @@\n+f\n"
    episode = run_script_episode(
        make_package(tmp_path), f"{EDIT}; printf '{link}' >> candidate.patch"
    )
    assert episode.receipt["reward"] == 0


def test_agent_reads_task_from_stdin_and_leaves_no_children(tmp_path):
    episode = run_script_episode(make_package(tmp_path), "cat; sleep 600 & echo $! >&2")
    assert episode.submission.stdout.startswith(b"Fix bug.\n")
    wait_until(lambda: not is_running(episode.submission.stderr))


def test_each_phase_starts_from_a_clean_subject(tmp_path):
    check = (
        "import os; assert sorted(os.listdir()) == ['d', 'f'] and os.listdir('d') == ['g'];"
        " assert open('d/g').read() == 'g' and not os.access('f', os.X_OK);"
        " open('d/g', 'w').write('h'); os.mkdir('d/new'); os.chmod('f', 0o755)"
    )
    package = pack_scaffold(
        make_classic_scaffold(tmp_path / "env", {"f": "a\n", "d/g": "g"}, check)
    )
    script = f"{EDIT}; cp -p d/g old; printf x > d/g; touch -r old d/g; mkdir -m 0 shut"
    assert run_script_episode(package, script).receipt["reward"] == 1


def test_replay_reports_nondeterministic_test_output(tmp_path):
    episode = run_script_episode(make_package(tmp_path, "import time; print(time.time_ns())"), EDIT)
    report = replay_episode(save_episode(episode, tmp_path / "saved"))
    assert (report["outcome"], report["checks"]["signals"]["tests"]["output_differs"]) == (
        "closed",
        True,
    )


@needs_sandbox
def test_replay_runs_commands_in_sandbox(tmp_path):
    marker_file = tmp_path / "mark"
    check = f"import os; os.system('touch {marker_file}')"
    directory = save_episode(
        run_script_episode(make_package(tmp_path, check), EDIT), tmp_path / "saved"
    )
    marker_file.unlink()
    assert (replay_episode(directory)["outcome"], marker_file.exists()) == ("closed", False)


def test_repeated_save_verifies_existing_episode(tmp_path):
    episode = run_script_episode(make_package(tmp_path), EDIT)
    directory = save_episode(episode, tmp_path / "saved")
    assert save_episode(episode, tmp_path / "saved") == directory
    (directory / "subject/f").write_text("other")
    assert get_refusal_code(save_episode, episode, tmp_path / "saved") == "EPISODE_NOT_PERSISTED"


@pytest.mark.parametrize(
    ("write", "code"),
    [
        ("yes '[' | head -c 99999", "RESULT_TOO_DEEP"),
        ("head -c 9999999 /dev/zero", "RESULT_TOO_LARGE"),
        ("""printf %s '{"finding": {"summary": "\\ud800"}}'""", "CANONICAL_ENCODING"),
    ],
)
def test_unhashable_result_is_rejected(tmp_path, write, code):
    assert (
        get_refusal_code(run_script_episode, make_package(tmp_path), f"{write} > result.json")
        == code
    )


def test_unsupported_policy_is_rejected(tmp_path):
    assert (
        get_refusal_code(
            run_script_episode, make_package(tmp_path, policy={"network": "disabled"}), ":"
        )
        == "POLICY_UNSUPPORTED"
    )


def test_agent_is_not_run_without_required_verifier(tmp_path):
    env = make_classic_scaffold(tmp_path / "env", {"f": ""})
    set_json_value(env / "task.json", ["test_plan"], ...)
    episode = run_script_episode(pack_scaffold(env), f"touch {tmp_path}/ran")
    assert (episode.receipt["status"], episode.receipt["reward"]) == ("invalid", None)
    assert not (tmp_path / "ran").exists()


def test_pack_rejects_undeclared_binary_file(tmp_path):
    env = make_classic_scaffold(tmp_path / "env", {"f": b"\xff"})
    assert get_refusal_code(pack_scaffold, env) == "SUBJECT_NOT_TEXT"
    set_json_value(env / "snapshot_def.json", ["binary_paths"], ["f"])
    assert json.loads((pack_scaffold(env) / "snapshot.json").read_bytes())["binary_paths"] == ["f"]
