"""Save and load episodes. An episode directory has everything needed to recompute its receipt."""

import time
from pathlib import Path
from typing import Any, NamedTuple

from travis.traaviis.kernel import EPISODE_VERSION, Episode, build_receipt, get_profile
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring import rewards
from travis.traaviis.sessions import Submission
from travis.traaviis.storage.canonical_json import (
    Document,
    encode_pretty_json,
    get_field,
    get_object_list,
    get_string_list,
    parse_json,
    read_document,
)
from travis.traaviis.storage.content_ids import (
    compute_content_id,
    digest_bytes,
    digest_json,
    has_valid_content_id,
)
from travis.traaviis.storage.file_trees import FileTree, write_file
from travis.traaviis.storage.safe_paths import normalize_safe_path, read_member
from travis.traaviis.storage.snapshots import VerifiedFiles
from travis.traaviis.storage.temp_directories import stage_directory, sync_filesystem
from travis.traaviis.tasks import Task, verify_task

EPISODE_MANIFEST_FILE = "episode-bundle.json"
EPISODE_UNAVAILABLE = RefusalCode.EPISODE_UNAVAILABLE
_VERSION = "traaviis.episode-bundle.v1"
EVIDENCE_MISMATCH = RefusalCode.EPISODE_EVIDENCE_MISMATCH


class SavedEpisode(NamedTuple):
    """An episode loaded from a directory, with the problems found, keyed by check name."""

    episode: Episode
    declared_id: object
    problems: dict[str, list[str]]


def episode_files(episode: Episode, with_logs: bool = False) -> dict[str, bytes]:
    """Return the files specific to `episode`. `write_subject` and `write_task` write the rest."""
    task, receipt, submission, evidence, logs = episode
    if submission is None:
        raise Refusal(
            RefusalCode.EPISODE_NOT_PERSISTED, "The agent was not run, so there is no episode."
        )
    files: dict[str, bytes] = {}

    def add_file(path: str, value: object) -> str:
        files[path] = (
            value if isinstance(value, bytes) else encode_pretty_json(value, sort_keys=True)
        )
        return path

    members = {
        "receipt": add_file("receipt.json", receipt),
        **{name: f"{name}.json" for name in ("task", "reward", "snapshot")},
        "subject": "subject",
        "trace": add_file("evidence/trace.json", submission.trace),
        "finding": add_file("evidence/finding.json", submission.finding),
        "patch": submission.patch and add_file("evidence/candidate.patch", submission.patch),
        "verifiers": {
            n: add_file(f"evidence/verifiers/{n}.json", item) for n, item in evidence.items()
        },
        "process": {
            "stdout": add_file("evidence/process/stdout.bin", submission.stdout),
            "stderr": add_file("evidence/process/stderr.bin", submission.stderr),
            "policy_violations": add_file(
                "evidence/process/policy-violations.json", submission.violations
            ),
            "stdout_truncated": submission.truncated[0],
            "stderr_truncated": submission.truncated[1],
        },
    }
    # TRAAVIIS rejects an episode that contains any additional file.
    if task.is_strict or with_logs:
        members["hidden"] = task.hidden_tests and "hidden"
        members["logs"] = {
            name: add_file(f"evidence/logs/{name}.log", log) for name, log in logs.items()
        }
    manifest = {
        "episode_bundle_version": _VERSION,
        "episode_id": receipt["episode_id"],
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "members": members,
    }
    add_file(EPISODE_MANIFEST_FILE, manifest)
    return files


def save_episode(episode: Episode, output_directory: Path) -> Path:
    """Save `episode` in `output_directory` under its id, and return that path.

    Before the final rename, the receipt is recomputed from the written files. The tests are not run
    again.
    """
    episode_directory = output_directory / str(episode.receipt["episode_id"])
    try:
        if not episode_directory.exists():
            with stage_directory(episode_directory) as staging_directory:
                _write_episode(episode, staging_directory)
                load_verified_episode(staging_directory, episode_directory.name)
                sync_filesystem(staging_directory)
            sync_filesystem(output_directory)
            return episode_directory
    except Refusal, OSError:
        if not episode_directory.exists():  # otherwise another process saved it first
            raise
    load_verified_episode(episode_directory, episode_directory.name)
    return episode_directory


def _write_episode(episode: Episode, directory: Path) -> None:
    write_subject(episode.task, directory)
    write_task(episode.task, directory)
    for path, data in episode_files(episode).items():
        write_file(directory / path, [data])


def write_subject(task: Task, directory: Path) -> None:
    write_file(directory / "snapshot.json", [encode_pretty_json(task.snapshot, sort_keys=True)])
    _write_content(task.subject, directory / "subject")


def write_task(task: Task, directory: Path) -> None:
    write_file(directory / "task.json", [encode_pretty_json(task.document, sort_keys=True)])
    write_file(directory / "reward.json", [encode_pretty_json(task.reward, sort_keys=True)])
    if task.hidden_tests:
        _write_content(task.hidden_tests, directory / "hidden")


def _write_content(content: VerifiedFiles, directory: Path) -> None:
    directory.mkdir()
    for path in content.digests:
        write_file(f"{directory}/{path}", content.stream(path), content.get_stored_mode(path))


def load_verified_episode(directory: Path, episode_id: str, task: Task | None = None) -> Episode:
    """Return the episode in `directory`. Raise `Refusal` unless it hashes to `episode_id`."""
    try:
        episode, declared_id, problems_by_check = load_episode(directory, task)
        problems = [
            problem for check_problems in problems_by_check.values() for problem in check_problems
        ]
        computed_ids = {
            compute_content_id("episode", episode.receipt),
            rebuild_receipt(episode)["episode_id"],
        }
        if computed_ids != {episode_id} or declared_id != episode_id:
            problems.append("the receipt does not follow from the evidence")
    except Refusal as error:
        problems = [error.message]
    if problems:
        message = f"The episode in {directory} is corrupt. Remove it, and run again."
        raise Refusal(RefusalCode.EPISODE_NOT_PERSISTED, message, problems=problems)
    return episode


def rebuild_receipt(episode: Episode) -> Document:
    """Return the receipt computed from the evidence of `episode` and its recorded host metadata."""
    task, receipt, submission, evidence, _ = episode
    assert submission is not None
    host = {key: receipt["execution_facts"].get(key) for key in ("platform", "toolchain")}
    return build_receipt(task, submission, evidence, receipt["verifier_versions"], host)


def load_episode(directory: Path, task: Task | None = None) -> SavedEpisode:
    """Read and check the episode in `directory` without running any command.

    Raise `Refusal` if it cannot be parsed. If `task` is passed, `directory` needs only the files of
    `episode_files`.
    """
    manifest = read_document(directory, EPISODE_MANIFEST_FILE, EPISODE_UNAVAILABLE)
    members = get_field(manifest, "members", dict, EPISODE_UNAVAILABLE)

    def read_member_document(name: str) -> Document:
        return read_document(directory, members.get(name), EPISODE_UNAVAILABLE)

    receipt, trace = read_member_document("receipt"), read_member_document("trace")
    versions = (manifest.get("episode_bundle_version"), receipt.get("episode_version"))
    if versions != (_VERSION, EPISODE_VERSION):
        raise Refusal(EPISODE_UNAVAILABLE, f"The episode's version is not known: {versions}.")
    tree = FileTree(directory)
    if task is None:
        documents = (
            read_member_document("task"),
            read_member_document("reward"),
            read_member_document("snapshot"),
        )
        hidden_root = normalize_safe_path(members.get("hidden"))
        task = verify_task(tree, *documents, members.get("subject"), hidden_root)
    evidence_paths, log_paths = (
        get_field(members, key, dict, EVIDENCE_MISMATCH) for key in ("verifiers", "logs")
    )
    episode = Episode(
        task,
        receipt,
        _load_submission(directory, members, receipt, trace),
        {
            name: read_document(directory, path, EVIDENCE_MISMATCH)
            for name, path in evidence_paths.items()
        },
        {name: read_member(directory, path, EVIDENCE_MISMATCH) for name, path in log_paths.items()},
    )
    problems = {
        "tree": _find_tree_problems(tree, members, episode),
        "closure": _find_closure_problems(episode, trace),
        "artifacts": _find_artifact_problems(episode),
    }
    return SavedEpisode(episode, manifest.get("episode_id"), problems)


def _load_submission(
    directory: Path, members: Document, receipt: Document, trace: Document
) -> Submission:
    process = get_field(members, "process", dict, EVIDENCE_MISMATCH)
    execution_metadata = get_field(receipt, "execution_facts", dict, EVIDENCE_MISMATCH)
    finding = read_document(directory, members.get("finding"), EVIDENCE_MISMATCH)
    claims, events = (
        get_object_list(finding, "claims", EVIDENCE_MISMATCH),
        get_object_list(trace, "events", EVIDENCE_MISMATCH),
    )
    if len(claims) != 1 or len(events) != 1 or not claims[0].keys() >= {"statement", "citations"}:
        raise Refusal(
            EVIDENCE_MISMATCH, "An episode needs exactly one event and one complete claim."
        )
    if not isinstance(claims[0]["citations"], list) or not execution_metadata:
        raise Refusal(
            EVIDENCE_MISMATCH, "The finding lacks citations, or the receipt execution_facts."
        )
    get_field(events[0], "exit_code", int, EVIDENCE_MISMATCH)
    try:
        violations = parse_json(
            read_member(directory, process.get("policy_violations"), EVIDENCE_MISMATCH)
        )
    except ValueError as error:
        raise Refusal(EVIDENCE_MISMATCH, f"The policy violations are not JSON: {error}.") from None
    patch_path = members.get("patch")
    return Submission(
        finding,
        None if patch_path is None else read_member(directory, patch_path, EVIDENCE_MISMATCH),
        trace,
        get_field(
            get_field(execution_metadata, "runner", dict, EVIDENCE_MISMATCH),
            "profile",
            str,
            EVIDENCE_MISMATCH,
        ),
        get_field(execution_metadata, "sandbox", dict, EVIDENCE_MISMATCH),
        read_member(directory, process.get("stdout"), EVIDENCE_MISMATCH),
        read_member(directory, process.get("stderr"), EVIDENCE_MISMATCH),
        (bool(process.get("stdout_truncated")), bool(process.get("stderr_truncated"))),
        get_string_list({"violations": violations}, "violations", EVIDENCE_MISMATCH),
        get_field(execution_metadata, "agent_process", dict, EVIDENCE_MISMATCH).get("refused"),
    )


def _find_tree_problems(tree: FileTree, members: Document, episode: Episode) -> list[str]:
    def collect_paths(value: Any) -> list[str | None]:
        if isinstance(value, dict):
            return [path for item in value.values() for path in collect_paths(item)]
        return [normalize_safe_path(value)]

    expected_paths = {EPISODE_MANIFEST_FILE, *collect_paths(members)}
    for content in filter(None, (episode.task.subject, episode.task.hidden_tests)):
        if content.root.is_relative_to(tree.root):
            root = content.root.relative_to(tree.root)
            expected_paths.update(f"{root}/{path}" for path in content.digests)
    return [f"{path} is not listed" for path in tree.entries if path not in expected_paths]


def _find_closure_problems(episode: Episode, trace: Document) -> list[str]:
    task, receipt = episode.task, episode.receipt
    check_results = {
        "task": receipt.get("task_id") == task.id,
        "reward": receipt.get("reward_id") == task.reward["reward_id"],
        "subject": receipt.get("subject") == {"snapshot_id": task.snapshot["snapshot_id"]},
        "trace": has_valid_content_id("trace", trace)
        and receipt.get("trace_id") == trace["trace_id"],
    }
    return [
        f"the {name} is not the receipt's"
        for name, is_valid in check_results.items()
        if not is_valid
    ]


def _find_artifact_problems(episode: Episode) -> list[str]:
    task, receipt, submission, evidence, _ = episode
    assert submission is not None
    (event,), finding, patch = submission.trace["events"], submission.finding, submission.patch
    outputs = get_field(receipt, "outputs", dict, EVIDENCE_MISMATCH)
    recorded_evidence = get_field(receipt, "verification_evidence", dict, EVIDENCE_MISMATCH)
    check_results = {
        "finding": has_valid_content_id("finding", finding)
        and finding["finding_id"] == outputs.get("finding_id"),
        "patch": outputs.get("patch_id")
        == (None if patch is None else get_profile(task).compute_patch_id(patch)),
        "stdout": event.get("stdout_digest") == digest_bytes(submission.stdout),
        "stderr": event.get("stderr_digest") == digest_bytes(submission.stderr),
        "violations": event.get("policy_violations_digest") == digest_json(submission.violations),
        "set of evidence files": sorted(evidence) == task.signals == sorted(recorded_evidence),
    }
    for name, item in evidence.items():
        recorded_digest = get_field(recorded_evidence, name, dict, EVIDENCE_MISMATCH).get("digest")
        check_results[f"{name} evidence"] = (
            recorded_digest == digest_json(item) and item.get("state") in rewards.SIGNAL_STATES
        )
    return [
        f"the {name} does not match" for name, is_valid in check_results.items() if not is_valid
    ]
