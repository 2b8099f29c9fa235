"""The `Substrate` interface, through which the packer validates and identifies a subject."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring.rewards import get_planned_signals, get_weighted_signals
from travis.traaviis.storage.canonical_json import (
    Document,
    get_field,
    get_object_list,
    get_string_list,
    read_document,
)
from travis.traaviis.storage.content_ids import compute_content_id, has_valid_content_id
from travis.traaviis.storage.file_trees import FileTree, PackageMember

ENVIRONMENT_FILE = "environment.json"
# By document kind: the error codes for an unreadable document, and for a wrong id.
_REOPEN_CODES = {
    "task": (RefusalCode.REOPEN_TASK, RefusalCode.REOPEN_TASK_ID),
    "reward": (RefusalCode.REOPEN_REWARD, RefusalCode.REOPEN_REWARD_ID),
}


class Subject(NamedTuple):
    """A subject, with the id computed from its content."""

    entry: Document  # the "subject" object of environment.json
    members: dict[str, PackageMember]
    root: str = ""  # the member directory that a task's paths are relative to


class Package(NamedTuple):
    """A package's documents. `tasks` and `rewards` are keyed by id."""

    environment: Document
    tasks: dict[str, Document]
    rewards: dict[str, Document]


class Substrate(ABC):
    """Base class for a kind of subject.

    Admission consists of `validate_subject`, `recompute_subject_identity`, `verify_closure` and
    `reopen_package`. The other public methods let a profile extend a task or a package.
    """

    profile: str
    kind: str
    id_field: str
    evaluable = False

    def read_source(self, source: Path, name: object, code: str) -> Document:
        """Return the authored document `name`. The error `code` also identifies its kind."""
        return read_document(source, name, code)

    def validate_subject(self, source: Path, subject: object) -> Document:
        """Return `subject` from env.json. Raise `Refusal` if it is invalid for this profile."""
        if not isinstance(subject, dict):
            raise Refusal(
                RefusalCode.SUBJECT_MALFORMED, 'In env.json, "subject" must be an object.'
            )
        if subject.get("kind") != self.kind:
            raise Refusal(
                RefusalCode.SUBJECT_KIND, f'A {self.profile} subject has the kind "{self.kind}".'
            )
        if self.id_field in subject:
            raise Refusal(
                RefusalCode.SUBJECT_PREBOUND, f'Remove "{self.id_field}": packing derives it.'
            )
        return subject

    @abstractmethod
    def recompute_subject_identity(self, source: Path, subject: Document) -> Subject: ...

    def verify_closure(self, package: Package) -> None:
        """Raise `Refusal` if a reference in `package` does not resolve."""
        environment, tasks, rewards = package
        subject_id = get_field(environment, "subject", dict, RefusalCode.CLOSURE_SUBJECT).get(
            self.id_field
        )
        if not subject_id:
            raise Refusal(
                RefusalCode.CLOSURE_SUBJECT, f"The environment has no subject.{self.id_field}."
            )
        for entry in get_object_list(environment, "tasks", RefusalCode.CLOSURE_TASK):
            if (task := tasks.get(entry["task_id"])) is None:
                raise Refusal(RefusalCode.CLOSURE_TASK, f"The task {entry['path']} is missing.")
            if (reward := rewards.get(str(task.get("reward_id")))) is None:
                raise Refusal(
                    RefusalCode.CLOSURE_REWARD, f"{entry['path']} names an unlisted reward."
                )
            task_subject = get_field(task, "subject", dict, RefusalCode.CLOSURE_SUBJECT_BINDING)
            if task_subject.get(self.id_field) != subject_id:
                raise Refusal(
                    RefusalCode.CLOSURE_SUBJECT_BINDING, f"{entry['path']} has a different subject."
                )
            self.check_task(task, reward)
        for name, members in get_field(
            environment, "splits", dict, RefusalCode.CLOSURE_SPLIT
        ).items():
            if not tasks.keys() >= set(members or ()):
                raise Refusal(
                    RefusalCode.CLOSURE_SPLIT, f"The split {name} names an unlisted task."
                )

    def reopen_package(self, tree: FileTree) -> Package:
        """Read the package in `tree`, and verify every id against the written files."""
        environment = read_document(tree.root, ENVIRONMENT_FILE, RefusalCode.REOPEN_MANIFEST)
        _require_sorted_ids(environment)
        if not has_valid_content_id("env", environment):
            raise Refusal(
                RefusalCode.REOPEN_ENV_ID, f"{ENVIRONMENT_FILE} was changed after packing."
            )
        rewards = _load_verified_documents(tree.root, environment, "reward", "rew")
        package = Package(
            environment, _load_verified_documents(tree.root, environment, "task", "task"), rewards
        )
        self._reopen_subject(
            tree, get_field(environment, "subject", dict, RefusalCode.REOPEN_SUBJECT), package
        )
        self.verify_closure(package)
        return package

    @abstractmethod
    def _reopen_subject(self, tree: FileTree, subject: Document, package: Package) -> None: ...

    def check_task(self, task: Document, reward: Document) -> None:
        """Raise `Refusal` if `reward` does not cover the signals that `task` requires."""
        required = set(get_planned_signals(task, "required"))
        if missing_signals := sorted(required - set(get_weighted_signals(reward))):
            raise Refusal(
                RefusalCode.CLOSURE_VERIFIER,
                "The reward lacks required signals.",
                signals=missing_signals,
            )
        if conflicting_signals := sorted(
            required & set(get_planned_signals(task, "not_applicable"))
        ):
            message = "A signal cannot be both required and not applicable."
            raise Refusal(RefusalCode.CLOSURE_VERIFIER, message, signals=conflicting_signals)
        if task.get("test_plan") is not None:
            plan = get_field(task, "test_plan", dict, RefusalCode.CLOSURE_RUN_POLICY)
            if not get_field(plan, "run_policy", dict, RefusalCode.CLOSURE_RUN_POLICY).get(
                "runner_profile"
            ):
                message = 'A test plan needs "run_policy" with a "runner_profile".'
                raise Refusal(RefusalCode.CLOSURE_RUN_POLICY, message)

    def bind_task(self, source: Path, task: Document) -> tuple[Document, dict[str, PackageMember]]:
        """Return `task` with the digests of its files added, and those files by path."""
        return task, {}

    def build_entry_points(self, package: Package) -> dict[str, PackageMember]:
        return {}


def _require_sorted_ids(environment: Document) -> None:
    code = RefusalCode.MANIFEST_NONCANONICAL
    splits = get_field(environment, "splits", dict, code)
    id_lists = [get_string_list(splits, name, code) for name in splits]
    for document_kind in ("task", "reward"):
        entries = get_object_list(environment, document_kind + "s", code)
        id_lists.append([get_field(entry, document_kind + "_id", str, code) for entry in entries])
    if any(ids != sorted(set(ids)) for ids in id_lists):
        raise Refusal(code, "Tasks, rewards and splits must be sorted by id, without duplicates.")


def _load_verified_documents(
    root: Path, environment: Document, document_kind: str, id_prefix: str
) -> dict[str, Document]:
    id_field, documents = f"{document_kind}_id", {}
    code, id_code = _REOPEN_CODES[document_kind]
    for entry in get_object_list(environment, document_kind + "s", code):
        document = read_document(root, entry.get("path"), code)
        if (
            not compute_content_id(id_prefix, document)
            == entry.get(id_field)
            == document.get(id_field)
        ):
            raise Refusal(id_code, f"{entry['path']} was changed after packing.")
        documents[entry[id_field]] = document
    return documents
