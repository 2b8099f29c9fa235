"""Compare results with reference data from TRAAVIIS and the Forge engine."""

import json
import shutil
import zipfile

import pytest
import trio

from support import get_fixture_path, write_files
from support.evals import (
    copy_reference_case,
    get_refusal_code,
    load_reference_cases,
    read_directory_contents,
    replay_episode,
)
from travis.traaviis.authoring.scaffolds import find_id_tokens
from travis.traaviis.bundles import archive_bundle, verify_bundle
from travis.traaviis.episodes import save_episode
from travis.traaviis.kernel import run_episode, score
from travis.traaviis.pack import pack
from travis.traaviis.profiles.classic.patch_applier import apply_classic_patch
from travis.traaviis.scoring.finding_verifier import parse_finding
from travis.traaviis.sessions import EpisodeOptions, Submission, build_trace, open_session
from travis.traaviis.storage import canonical_json
from travis.traaviis.storage.archives import extract_to_temporary_directory
from travis.traaviis.storage.content_ids import compute_content_id
from travis.traaviis.tasks import open_package, open_task
from travis.traaviis.wrl import lowering

HOST = EpisodeOptions("linux-x86_64", {"profile": "fixture", "resolved": {}})
# (reward, state of the patch signal) for the cases that TRAAVIIS scores incorrectly.
CORRECTED_RESULTS = {"prose-as-patch": (0.2, "fail"), "git-two-files": (1.0, "pass")}


def load_expected():
    return json.loads(get_fixture_path("traaviis/expected.json").read_bytes())


@pytest.mark.parametrize(("name", "case"), load_reference_cases("vectors.json", "canonical_json"))
def test_canonical_json_matches_reference(name, case):
    assert (
        canonical_json.encode_canonical_json(
            canonical_json.parse_json(case["input"].encode())
        ).decode()
        == case["canonical"]
    )


@pytest.mark.parametrize(("name", "case"), load_reference_cases("vectors.json", "id_tokens"))
def test_id_tokens_match_reference(name, case):
    assert [list(token) for token in find_id_tokens(case["text"])] == case["tokens"]


@pytest.mark.parametrize(
    ("name", "case"), load_reference_cases("vectors.json", "patch_v1", "cases")
)
def test_patch_applier_matches_reference(name, case):
    files = {"f": b"a\nb\nc\n", "g": b"x", "e": b""}
    result = apply_classic_patch(case["diff"].encode(), files.get)
    if result is not None:
        result = {p: data and data.decode() for p, data in result.items() if data != files.get(p)}
        result = {path: "" if text == b"" else text for path, text in result.items()}
    assert result == case.get("changed")


def test_world_lowering_matches_reference():
    cases = [
        json.loads(line) for line in get_fixture_path("wrl/vectors.jsonl").read_bytes().splitlines()
    ]
    assert len(cases) > 50
    for case in cases:
        code = get_refusal_code(lowering.lower_world, case["source"])
        if "sem_id" in case:
            assert (
                compute_content_id("sem", lowering.lower_world(case["source"])) == case["sem_id"]
            ), case["name"]
        else:
            assert code and case["error"] in (code, "FORGE_INTERNAL"), case["name"]


@pytest.mark.parametrize(("name", "case"), load_reference_cases("expected.json", "pack"))
def test_package_bytes_match_reference(name, case, tmp_path):
    report = pack(copy_reference_case(f"scaffolds/{name}", tmp_path / "env"), tmp_path / "ours")
    assert [report[key] for key in ("env_id", "bundle_id", "runnable")] == [
        case[key] for key in ("env_id", "bundle_id", "runnable")
    ]
    assert read_directory_contents(tmp_path / "ours") == read_directory_contents(
        copy_reference_case(f"packages/{name}", tmp_path / "theirs")
    )


def test_frozen_ids_are_unchanged(tmp_path):
    report = pack(
        copy_reference_case("scaffolds/frozen-residency", tmp_path / "env"), tmp_path / "out"
    )
    assert report["env_id"].startswith("env-a38ec4c04532be258a59663588b0b7e6")
    assert report["subject"]["snapshot_id"].startswith("snap-c66198abf3ef6153d4bd6033fa40a0bd")
    assert report["tasks"][0]["task_id"].startswith("task-3b4b2599c1b414dae387675f2f2b7933")
    assert report["rewards"][0]["reward_id"].startswith("rew-25c4ce1276a7b70a473548354ae5d14f")


@pytest.mark.parametrize(("name", "case"), load_reference_cases("expected.json", "pack_variants"))
def test_edited_scaffold_result_matches_reference(name, case, tmp_path):
    source = copy_reference_case(f"scaffolds/{case['scaffold']}", tmp_path / "env", case["edits"])
    # A byte order mark is accepted, so this case fails on the empty object that follows it.
    expected = "ENV_VERSION" if name == "env-bom" else case.get("error")
    assert get_refusal_code(pack, source, tmp_path / "out") == expected
    if "error" in case:
        assert list(tmp_path.iterdir()) == [source]
    else:
        report = verify_bundle(tmp_path / "out")
        assert (report["env_id"], report["bundle_id"]) == (case["env_id"], case["bundle_id"])


@pytest.mark.parametrize(("name", "case"), load_reference_cases("expected.json", "package_tamper"))
def test_modified_package_error_matches_reference(name, case, tmp_path):
    package = copy_reference_case(
        f"packages/{case['package']}", tmp_path / "package", case["edits"]
    )
    assert get_refusal_code(verify_bundle, package) == case["verify_bundle"]["error"]
    assert get_refusal_code(open_package, package) == case["eval_error"]


def run_candidate(case, tmp_path):
    files = case.get("files", {})
    write_files(tmp_path, files)
    program, *args = case["argv"]
    argv = [shutil.which(program), *(str(tmp_path / a) if a in files else a for a in args)]
    task = open_task(copy_reference_case(f"packages/{case['package']}", tmp_path / "package"))
    return trio.run(run_episode, task, argv, HOST)


@pytest.mark.parametrize(("name", "case"), load_reference_cases("expected.json", "candidates"))
def test_episode_id_matches_reference(name, case, tmp_path):
    episode = run_candidate(case, tmp_path)
    receipt = episode.receipt
    assert receipt["trace_id"] == case["trace_id"]
    if name in CORRECTED_RESULTS:
        assert (receipt["reward"], receipt["verification"]["patch"]) == CORRECTED_RESULTS[name]
    else:
        keys = ("verification", "reward", "status", "episode_id")
        assert [receipt[key] for key in keys] == [case[key] for key in keys]
    assert replay_episode(save_episode(episode, tmp_path / "saved"))["outcome"] == "closed"


def test_saved_episode_bytes_match_reference(tmp_path):
    directory = save_episode(
        run_candidate(load_expected()["candidates"]["correct"], tmp_path), tmp_path / "s"
    )
    timestamp = json.loads((directory / "episode-bundle.json").read_bytes())["created_at"].encode()
    actual = {
        p: data.replace(timestamp, b"2026-01-01T00:00:00Z")
        for p, (data, _) in read_directory_contents(directory).items()
    }
    reference = read_directory_contents(get_fixture_path("traaviis/episodes/correct"))
    assert actual == {path: data for path, (data, _) in reference.items()}


@pytest.mark.parametrize(("name", "case"), load_reference_cases("expected.json", "episode_replay"))
def test_replay_outcome_matches_reference(name, case, tmp_path):
    directory = copy_reference_case(
        f"episodes/{case['episode']}", tmp_path / "episode", case["edits"]
    )
    assert replay_episode(directory)["outcome"] == case["outcome"]


def test_replay_report_matches_reference(tmp_path):
    reference = json.loads(get_fixture_path("traaviis/reports/verify-episode.json").read_bytes())
    for check in reference["checks"].values():
        if "detail" in check:
            check["detail"] = "holds"
    assert (
        replay_episode(copy_reference_case("episodes/correct", tmp_path / "episode")) == reference
    )


async def test_submitted_candidate_id_matches_reference(tmp_path):
    case = load_expected()["ors"]
    arguments = case["arguments"]
    submission = Submission(
        parse_finding(json.dumps(arguments).encode(), lenient=True),
        arguments["patch"].encode(),
        build_trace(
            "traaviis.submission-trace.v1",
            result=canonical_json.encode_canonical_json(arguments["finding"]),
        ),
        "traaviis.ors-submission.v1",
        {},
    )
    task = open_task(copy_reference_case("packages/repair", tmp_path / "package"))
    async with open_session(task, HOST) as session:
        directory = save_episode(await score(session, submission), tmp_path / "saved")
    assert directory.name == case["metadata"]["episode_id"]
    assert (await trio.to_thread.run_sync(replay_episode, directory))["outcome"] == "closed"


def test_archive_matches_reference(tmp_path):
    reference = get_fixture_path("traaviis/exec-binary.zip")
    with extract_to_temporary_directory(reference) as directory:
        assert (
            verify_bundle(directory)["bundle_id"]
            == load_expected()["pack"]["exec-binary"]["bundle_id"]
        )
        archive_bundle(directory, tmp_path / "ours.zip")

    def list_zip_entries(path):
        with zipfile.ZipFile(path) as archive:
            keys = (
                "filename",
                "date_time",
                "external_attr",
                "create_system",
                "compress_type",
                "CRC",
            )
            return [[getattr(info, key) for key in keys] for info in archive.infolist()]

    assert list_zip_entries(tmp_path / "ours.zip") == list_zip_entries(reference)
