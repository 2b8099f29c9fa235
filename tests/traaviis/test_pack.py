"""The invariants of scaffolding (L1 to L7) and of packing (P1 to P10)."""

import json
import os
import re
import shlex
import signal

import pytest

from support import REPOSITORY_ROOT, write_files
from support.evals import (
    EPISODE_OPTIONS,
    get_refusal_code,
    pack_scaffold,
    read_directory_contents,
    run_script_episode,
    set_json_value,
)
from travis.traaviis.admission import Package
from travis.traaviis.authoring import scaffolds
from travis.traaviis.authoring.scaffolds import (
    ID_PREFIXES,
    find_id_tokens,
    find_identity_violations,
)
from travis.traaviis.authoring.templates import TEMPLATES
from travis.traaviis.bundles import verify_bundle
from travis.traaviis.pack import pack
from travis.traaviis.storage.content_ids import compute_content_id
from travis.traaviis.substrates import ExactRepository
from travis.traaviis.tasks import open_package
from travis.traaviis.wrl.compiler import compute_world_id

GOLDEN = "sem-8ae91fe9cbc5fd086ce4356d587c403211e5c7b2b3ebdd316496367429ecfe4a"
PINNED = "sem-67e954cfe3115166b49388366df3f062a46572ba2baf53380f1520f4050b60ae"
REPOSITORIES = ["evidence-residency", "residency-repair"]
HEX = "42d0bb07e5f83e9e" * 4
PIN = ["identity_policy", "must_remain", "world", "before_id"]
each_template = pytest.mark.parametrize("name", TEMPLATES)


def write_template(directory, name="evidence-residency"):
    scaffolds.write_scaffold(TEMPLATES[name].files, directory)
    return directory


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.fixture
def env(tmp_path):
    return write_template(tmp_path / "env")


@each_template
def test_l1_template_contains_no_id(name):
    assert find_identity_violations(TEMPLATES[name].files) == []


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("README.md", f"see prev-episode-{HEX}"),
        ("README.md", "snap-abcdef12ZZZ"),
        ("README.md", f"evaluation-{HEX}"),
        ("task.json", '{"a": [{"reward_id": null}]}'),
        ("task.json", "{"),
    ],
)
def test_l1_scaffold_with_id_is_rejected(path, content, tmp_path):
    files = {**TEMPLATES["residency-repair"].files, path: content.encode()}
    assert get_refusal_code(scaffolds.write_scaffold, files, tmp_path / "env") == "SOURCE_PREBOUND"


def test_l1_guard_recognizes_every_generated_id(env):
    package = pack_scaffold(env)
    generated_json = json.dumps(
        [verify_bundle(package), run_script_episode(package, "echo > new").receipt, GOLDEN]
    )
    tokens = [token for token in find_id_tokens(generated_json) if len(token.remainder) == 64]
    assert {t.prefix for t in tokens if t.classification == "id"} == ID_PREFIXES - {
        "scen",
        "replay",
    }
    assert {token.classification for token in tokens} == {"id"}


@each_template
def test_l2_scaffold_is_independent_of_umask(name, tmp_path):
    before = os.umask(0o077)
    try:
        first = read_directory_contents(write_template(tmp_path / "a", name))
    finally:
        os.umask(before)
    assert first == read_directory_contents(write_template(tmp_path / "b", name))
    assert first == {path: (data, 0o644) for path, data in TEMPLATES[name].files.items()}


def test_l3_subject_kind_matches_substrate():
    world, repository = (TEMPLATES[n].files for n in ("golden-spinner", "residency-repair"))
    assert world.keys() & repository.keys() == {"README.md", "env.json"}
    kinds = [json.loads(files["env.json"])["subject"]["kind"] for files in (world, repository)]
    assert kinds == ["wrl_source", "repository_snapshot"]


@pytest.mark.parametrize("name", REPOSITORIES)
def test_l4_every_document_declares_its_version(name):
    text = b"".join(TEMPLATES[name].files.values()).decode()
    assert set(re.findall(r'"(?:\w+_version|runner_profile)": "(.*)"', text)) == {
        *("traaviis.environment.v1", "traaviis.task.v1", "traaviis.reward.v1"),
        *("residency.snapshot-def.v1", "travis.test-plan.v1", "travis.strict.v1"),
    }


def test_l5_failed_scaffold_leaves_destination_unchanged(tmp_path):
    write_files(tmp_path / "used", {"mine": "kept"})
    assert get_refusal_code(write_template, tmp_path / "used") == "DEST_NOT_EMPTY"
    assert get_refusal_code(write_template, tmp_path / "used/mine") == "DEST_NOT_DIR"
    with pytest.raises(OSError):
        scaffolds.write_scaffold({"a": b"", "a/b": b""}, tmp_path / "env")
    assert sorted(map(str, tmp_path.rglob("*"))) == [f"{tmp_path}/used", f"{tmp_path}/used/mine"]


def test_l5_working_directory_is_filled_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_template(tmp_path, "golden-spinner")
    assert sorted(os.listdir()) == ["README.md", "env.json", "world.wrl"]


def test_l6_template_is_self_consistent(env):
    assert read_json(env / "snapshot_def.json")["include"] == sorted(
        read_directory_contents(env / "subject")
    )
    assert compute_world_id((env / "subject/world/frozen.wrl").read_bytes()) == PINNED
    assert compute_world_id(TEMPLATES["golden-spinner"].files["world.wrl"]) == GOLDEN


@each_template
def test_l7_scaffold_contains_no_host_path(name, tmp_path):
    text = b"".join(
        data for data, _ in read_directory_contents(write_template(tmp_path / "env", name)).values()
    ).decode()
    assert not re.search(r"""(^|[\s"'])(/|~/|[A-Z]:\\)\w""", text)
    assert str(REPOSITORY_ROOT) not in text


def test_p1_ids_match_written_files(env):
    package = pack_scaffold(env)
    files = {"env": "environment", "task": "task", "rew": "reward", "snap": "snapshot"}
    for id_prefix, name in files.items():
        document = read_json(package / f"{name}.json")
        assert compute_content_id(id_prefix, document) in document.values()


@pytest.mark.parametrize("document_kind", ["env", "task", "reward"])
def test_p1_declared_id_is_rejected(env, document_kind):
    set_json_value(env / f"{document_kind}.json", [f"{document_kind}_id"], "x")
    assert get_refusal_code(pack_scaffold, env) == "SOURCE_PREBOUND"


def find_changed_ids(env, edit):
    before = pack(env, env.with_name("before"))
    edit()
    after = pack(env, env.with_name("after"))
    return {
        k for k in ("env_id", "bundle_id", "subject", "tasks", "rewards") if before[k] != after[k]
    }


def test_p2_line_ending_changes_subject_id(env):
    path = env / "subject/src/mod.py"
    changed_ids = find_changed_ids(
        env, lambda: path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    )
    assert changed_ids == {"subject", "tasks", "env_id", "bundle_id"}


def test_p2_instructions_change_task_id(env):
    changed_ids = find_changed_ids(
        env, lambda: set_json_value(env / "task.json", ["instructions", "objective"], "Other.")
    )
    assert changed_ids == {"tasks", "env_id", "bundle_id"}


def test_p2_hidden_tests_change_task_id_but_not_subject_id(tmp_path):
    env = write_template(tmp_path / "env", "residency-repair")
    changed_ids = find_changed_ids(env, lambda: write_files(env, {"hidden/tests/test_new.py": ""}))
    assert changed_ids == {"tasks", "env_id", "bundle_id"}


@pytest.mark.parametrize("key", ["name", "description"])
def test_p3_presentation_changes_only_bundle_id(env, key):
    assert find_changed_ids(env, lambda: set_json_value(env / "env.json", [key], "Other")) == {
        "bundle_id"
    }


@pytest.mark.parametrize(
    ("file", "keys", "value", "code"),
    [
        ("reward.json", ["signals", "tests"], ..., "CLOSURE_VERIFIER"),
        ("task.json", ["test_plan"], ..., "CLOSURE_VERIFIER"),
        ("task.json", ["test_plan", "must_pas"], [], "TASK_MALFORMED"),
        ("task.json", ["test_plan", "hidden"], "absent", "HIDDEN_MISSING"),
        ("task.json", ["test_plan", "hidden"], "subject/tests", "MEMBER_COLLISION"),
        ("env.json", ["splits", "all"], ["absent.json"], "SPLIT_UNRESOLVED"),
        ("env.json", ["subject", "kind"], "wrl_source", "SUBJECT_KIND"),
    ],
)
def test_p4_unresolved_reference_is_rejected_before_writing(env, file, keys, value, code):
    set_json_value(env / file, keys, value)
    assert get_refusal_code(pack, env, env.parent / "deep/package") == code
    assert list(env.parent.iterdir()) == [env]


def test_p4_task_with_different_subject_is_rejected(env):
    environment, tasks = open_package(pack_scaffold(env))
    (task,) = tasks.values()
    other = {**task.document, "subject": {"snapshot_id": "another"}}
    package = Package(environment, {task.id: other}, {task.reward["reward_id"]: task.reward})
    assert get_refusal_code(ExactRepository().verify_closure, package) == "CLOSURE_SUBJECT_BINDING"


def test_p5_unlisted_file_is_rejected_unless_generated(env):
    write_files(env, {"subject/src/__pycache__/mod.pyc": "x"})
    assert not list(pack_scaffold(env).rglob("*.pyc"))
    write_files(env, {"subject/.env": "KEY=secret"})
    assert get_refusal_code(pack, env, env.with_name("again")) == "SUBJECT_DRIFT"


@pytest.mark.parametrize(
    ("path", "old", "code"),
    [
        ("task.json", "Fix it", "REOPEN_TASK_ID"),
        ("subject/src/mod.py", "max", "REOPEN_SUBJECT_BYTES"),
        ("hidden/tests/test_more.py", "Equal", "REOPEN_HIDDEN_BYTES"),
    ],
)
def test_p6_modified_package_is_rejected(tmp_path, path, old, code):
    package = pack_scaffold(write_template(tmp_path / "env", "residency-repair"))
    (package / path).write_text((package / path).read_text().replace(old, "x"))
    assert get_refusal_code(open_package, package) == code


def test_p6_file_modified_during_packing_is_rejected(env, monkeypatch):
    original_function = ExactRepository.build_entry_points

    def edit_first(self, package):
        write_files(env, {"subject/src/mod.py": "changed"})
        return original_function(self, package)

    monkeypatch.setattr(ExactRepository, "build_entry_points", edit_first)
    assert get_refusal_code(pack_scaffold, env) == "BUNDLE_MEMBER_HASH"
    assert list(env.parent.iterdir()) == [env]


def test_p7_pinned_id_is_computed_not_declared(env):
    assert read_json(pack_scaffold(env) / "task.json")[PIN[0]][PIN[1]][PIN[2]][PIN[3]] == PINNED
    set_json_value(env / "task.json", PIN, PINNED)
    assert get_refusal_code(pack, env, env.with_name("again")) == "SOURCE_PREBOUND"


@each_template
def test_p8_packing_is_deterministic(name, tmp_path):
    first, second = (
        read_directory_contents(pack_scaffold(write_template(tmp_path / directory, name)))
        for directory in "ab"
    )
    assert first == second


def test_p9_world_packs_unless_engine_is_unavailable(tmp_path, monkeypatch):
    env = write_template(tmp_path / "env", "golden-spinner")
    assert verify_bundle(pack_scaffold(env))["subject"] == {"semantic_artifact_id": GOLDEN}
    monkeypatch.setenv("TRVS_FORGE_DIR", str(tmp_path / "absent"))
    assert get_refusal_code(pack, env, tmp_path / "again") == "ENGINE_UNAVAILABLE"


def test_p9_external_engine_is_used_only_when_configured(tmp_path, monkeypatch):
    engine = (
        "ENGINE_API_VERSION = '1'\n"
        "def lower_source(text): return {'ok': True, 'semantic_artifact_id': 'theirs'}\n"
    )
    monkeypatch.chdir(write_files(tmp_path, {"forge/forge_api.py": engine}))
    monkeypatch.syspath_prepend(tmp_path / "restored-afterwards")
    world = TEMPLATES["golden-spinner"].files["world.wrl"]
    assert compute_world_id(world) == GOLDEN
    monkeypatch.setenv("TRVS_FORGE_DIR", "forge")
    assert compute_world_id(world) == "theirs"


def build_solution_script(line=3, quote="The orb makes a quarter turn on every second epoch."):
    citation = {"path": "spec/residency.md", "start_line": line, "end_line": line, "quote": quote}
    result = json.dumps(
        {"finding": {"summary": "It counted every epoch.", "citations": [citation]}}
    )
    fix = "echo 'def quarter_turns(n): return n // 2' > src/mod.py"
    return f"{fix}; printf %s {shlex.quote(result)} > $TRVS_RESULT_FILE"


CLAMP = "echo 'def clamp(v, low, high): return min(max(v, low), high)' > src/mod.py"


@pytest.mark.parametrize(
    ("name", "script", "reward"),
    [
        ("evidence-residency", build_solution_script(), 1),
        ("evidence-residency", build_solution_script(2, ""), 0.625),
        (
            "evidence-residency",
            build_solution_script() + "; echo '[door:d]' >> world/frozen.wrl",
            0.875,
        ),
        ("evidence-residency", build_solution_script() + "; rm world/frozen.wrl", 0.875),
        (
            "evidence-residency",
            build_solution_script() + "; echo 'import os; os._exit(0)' > src/mod.py",
            0,
        ),
        ("residency-repair", CLAMP, 1),
        ("residency-repair", CLAMP.replace("high)'", "10)'"), 0),
    ],
)
def test_p10_template_gives_full_reward_only_to_correct_solution(tmp_path, name, script, reward):
    receipt = run_script_episode(
        pack_scaffold(write_template(tmp_path / "env", name)), script, EPISODE_OPTIONS
    ).receipt
    assert (receipt["status"], receipt["reward"]) == ("ok", reward)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_killed_pack_leaves_no_partial_package(tmp_path):
    env, package = write_template(tmp_path / "env", "residency-repair"), tmp_path / "out/package"
    expected_contents = read_directory_contents(pack_scaffold(env))
    for step in range(1, 1000):
        if not (child := os.fork()):
            try:
                kill_at_step(step)
                pack(env, package)
            finally:
                os._exit(0)
        killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        if package.exists():
            assert read_directory_contents(package) == expected_contents
            package.rename(tmp_path / f"done-{step}")
        if not killed:
            break
    assert step > 30
    assert list(package.parent.iterdir()) == []  # each run removed the staging directory


def kill_at_step(step):
    """Kill this process just before its `step`th change to the file system."""
    steps = iter(range(step, 0, -1))

    def wrap_syscall(original_function):
        def call_or_kill(*args, **options):
            if next(steps) == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return original_function(*args, **options)

        return call_or_kill

    for name in ("mkdir", "fchmod", "write", "rename", "rmdir"):
        setattr(os, name, wrap_syscall(getattr(os, name)))
