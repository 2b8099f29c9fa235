"""Open a package for evaluation, and bind each task to its verified subject."""

import os
from pathlib import Path
from typing import NamedTuple

from travis.traaviis.admission import ENVIRONMENT_FILE
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring.rewards import list_scored_signals
from travis.traaviis.storage import snapshots
from travis.traaviis.storage.canonical_json import (
    Document,
    get_field,
    get_string_list,
    read_document,
)
from travis.traaviis.storage.content_ids import ID_FIELDS, add_content_id
from travis.traaviis.storage.file_trees import FileTree
from travis.traaviis.storage.safe_paths import normalize_safe_path, resolve_path_in_root
from travis.traaviis.storage.snapshots import VerifiedFiles
from travis.traaviis.substrates import get_substrate
lazy from travis.traaviis.profiles.strict.task_config import verify_hidden_tests

_SUBJECT_MISMATCH_CODE = RefusalCode.REOPEN_SUBJECT_BYTES


class Task(NamedTuple):
    """The inputs of an episode. `document`, `reward` and `snapshot` include their ids."""

    document: Document
    reward: Document
    snapshot: Document
    subject: VerifiedFiles
    hidden_tests: VerifiedFiles | None
    origin: Path  # the package or episode directory that contains the files

    @property
    def id(self) -> str:
        return str(self.document["task_id"])

    @property
    def is_strict(self) -> bool:
        return bool(self.snapshot["snapshot_version"] == snapshots.EXACT_SNAPSHOT_VERSION)

    @property
    def signals(self) -> list[str]:
        return list_scored_signals(self.document, self.reward)

    @property
    def objective(self) -> str:
        instructions = self.document.get("instructions")
        text = instructions.get("objective") if isinstance(instructions, dict) else instructions
        return text if isinstance(text, str) else ""


class Environment(NamedTuple):
    document: Document
    tasks: dict[str, Task]  # keyed and sorted by id

    @property
    def task_paths(self) -> dict[str, str]:
        return {entry["task_id"]: entry["path"] for entry in self.document.get("tasks") or []}


def open_package(package_directory: Path) -> Environment:
    """Verify the package in `package_directory`, and return all its tasks."""
    if not os.path.lexists(package_directory / ENVIRONMENT_FILE):
        raise Refusal(
            RefusalCode.ENV_MISSING,
            f"There is no {ENVIRONMENT_FILE} in {package_directory}. Run trvs pack.",
        )
    substrate = get_substrate(
        read_document(package_directory, ENVIRONMENT_FILE, RefusalCode.ENV_MALFORMED)
    )
    if not substrate.evaluable:
        raise Refusal(
            RefusalCode.SUBSTRATE_NOT_EVALUABLE, f"No agent can be run on a {substrate.profile}."
        )
    tree = FileTree(package_directory)
    environment, tasks, rewards = substrate.reopen_package(tree)
    snapshot = read_document(
        package_directory, environment["subject"]["snapshot"], RefusalCode.ENV_MEMBER
    )
    subject = verify_subject(tree, environment["subject"]["root"], snapshot)
    bound_tasks = {
        k: bind_task(tree, t, rewards[t["reward_id"]], snapshot, subject) for k, t in tasks.items()
    }
    return Environment(environment, bound_tasks)


def get_split_tasks(environment: Environment, name: str | None) -> list[Task]:
    """Return the tasks of the split `name`, or all tasks if `name` is None."""
    splits = {None: list(environment.tasks), **(environment.document.get("splits") or {})}
    package_name = environment.document.get("name") or "The package"
    if name not in splits:
        split_names = sorted(filter(None, splits))
        raise Refusal(
            RefusalCode.SPLIT_UNKNOWN, f"{package_name} has no split {name}.", splits=split_names
        )
    if not splits[name]:
        raise Refusal(
            RefusalCode.SPLIT_EMPTY, f"{package_name} has no tasks{f' in {name}' if name else ''}."
        )
    return [environment.tasks[task_id] for task_id in splits[name]]


def open_task(package_directory: Path, name: str | None = None) -> Task:
    """Return the task whose file name or id prefix is `name`, or the package's only task."""
    if name is None and os.path.lexists(package_directory / "bundle.json"):
        entry_points = _read_entry_points(package_directory)
        keys = ("task", "reward", "snapshot")
        task, reward, snapshot = (
            read_document(package_directory, entry_points[k], RefusalCode.ENV_MEMBER) for k in keys
        )
        return verify_task(
            FileTree(package_directory), task, reward, snapshot, entry_points["subject"]
        )
    environment = open_package(package_directory)
    tasks, task_paths = environment.tasks, environment.task_paths
    matching_ids = [
        key for key in tasks if name in (None, task_paths[key]) or key.startswith(str(name))
    ]
    if len(matching_ids) != 1:
        raise Refusal(
            RefusalCode.KERNEL_TASK_UNKNOWN,
            "Select one task with --task.",
            tasks=[*task_paths.values()],
        )
    return tasks[matching_ids[0]]


def read_packaged_agent_command(package_directory: Path) -> list[str]:
    """Return the command in the package's agent.json, or an empty list."""
    name = (
        _read_entry_points(package_directory)["agent"]
        if (package_directory / "bundle.json").exists()
        else None
    )
    if (
        not name
        or not resolve_path_in_root(package_directory, name, RefusalCode.ENV_MEMBER).exists()
    ):
        return []
    return get_string_list(
        read_document(package_directory, name, RefusalCode.ENV_MEMBER),
        "command",
        RefusalCode.ENV_MEMBER,
    )


def _read_entry_points(package_directory: Path) -> Document:
    defaults = {key: f"{key}.json" for key in ("task", "reward", "snapshot", "agent")}
    return {
        **defaults,
        "subject": "subject",
        **read_document(package_directory, "bundle.json", RefusalCode.ENV_MEMBER),
    }


def verify_subject(tree: FileTree, root: object, snapshot: Document) -> VerifiedFiles:
    if not resolve_path_in_root(tree.root, root, RefusalCode.REOPEN_SUBJECT).is_dir():
        raise Refusal(RefusalCode.REOPEN_SUBJECT, f"There is no directory {root} in {tree.root}.")
    return snapshots.verify_snapshot(
        tree, str(normalize_safe_path(root)), snapshot, _SUBJECT_MISMATCH_CODE
    )


def verify_task(
    tree: FileTree,
    task: Document,
    reward: Document,
    snapshot: Document,
    root: object,
    hidden_root: str | None = None,
) -> Task:
    """Return a task built from separate documents. Compute missing ids, and reject wrong ones."""
    subject = verify_subject(tree, root, snapshot)
    snapshot = _ensure_content_id("snap", snapshot, RefusalCode.REOPEN_SUBJECT_ID)
    reward = _ensure_content_id("rew", reward, RefusalCode.REOPEN_REWARD_ID)
    task = _ensure_content_id("task", task, RefusalCode.REOPEN_TASK_ID)
    if task.get("reward_id") != reward["reward_id"]:
        raise Refusal(
            RefusalCode.CLOSURE_REWARD,
            f"The task's reward_id is {task.get('reward_id')!r}; expected {reward['reward_id']!r}.",
        )
    declared_id = get_field(task, "subject", dict, RefusalCode.CLOSURE_SUBJECT_BINDING).get(
        "snapshot_id"
    )
    if declared_id != snapshot["snapshot_id"]:
        raise Refusal(
            RefusalCode.CLOSURE_SUBJECT_BINDING,
            f"The task's snapshot_id is {declared_id!r}; expected {snapshot['snapshot_id']!r}.",
        )
    return bind_task(tree, task, reward, snapshot, subject, hidden_root)


def _ensure_content_id(id_prefix: str, document: Document, code: str) -> Document:
    id_field, document_with_id = ID_FIELDS[id_prefix], add_content_id(id_prefix, document)
    if document.get(id_field) not in (None, document_with_id[id_field]):
        raise Refusal(code, f"The {id_field} does not match its document, which was changed.")
    return document_with_id


def bind_task(
    tree: FileTree,
    document: Document,
    reward: Document,
    snapshot: Document,
    subject: VerifiedFiles,
    hidden_root: str | None = None,
) -> Task:
    task = Task(document, reward, snapshot, subject, None, tree.root)
    if not task.is_strict:
        return task
    return task._replace(
        hidden_tests=verify_hidden_tests(
            tree, document, RefusalCode.REOPEN_HIDDEN_BYTES, hidden_root
        )
    )
