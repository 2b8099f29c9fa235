"""The substrates, one for each kind of subject: a WRL world or a repository."""

import stat
from pathlib import Path

from travis.errors import TravisError
from travis.files import parse_json_config
from travis.traaviis.admission import Package, Subject, Substrate
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage import snapshots
from travis.traaviis.storage.canonical_json import (
    Document,
    encode_pretty_json,
    get_string_list,
    omit_keys,
    read_document,
)
from travis.traaviis.storage.content_ids import ID_FIELDS, add_content_id, has_valid_content_id
from travis.traaviis.storage.file_trees import (
    FileTree,
    PackageMember,
    get_portable_mode,
    walk_files,
)
from travis.traaviis.storage.safe_paths import (
    matches_any_glob,
    normalize_safe_path,
    read_member,
    require_regular_file,
    resolve_path_in_root,
)
from travis.traaviis.wrl.compiler import compute_world_id
lazy from travis.traaviis.profiles.strict.task_config import (
    bind_hidden_tests,
    check_signals,
    parse_task_config,
    verify_hidden_tests,
)

# Maps a document's "missing" code to (error code for an unknown key, allowed keys).
_SOURCE_DOCUMENT_SCHEMAS: dict[str, tuple[RefusalCode, str]] = {
    RefusalCode.ENV_MISSING: (
        RefusalCode.ENV_MALFORMED,
        "environment_version subject distribution tasks rewards profiles splits",
    ),
    RefusalCode.SUBJECT_DEF: (
        RefusalCode.SUBJECT_DEF,
        "snapshot_def_version root include exclusions base_revision",
    ),
    RefusalCode.REWARD_MISSING: (
        RefusalCode.REWARD_MALFORMED,
        "reward_spec_version signals caps aggregation",
    ),
    RefusalCode.TASK_MISSING: (
        RefusalCode.TASK_MALFORMED,
        "task_spec_version subject instructions reward_spec verifier_plan termination"
        " agent_run_policy setup test_plan identity_policy",
    ),
}


class World(Substrate):
    profile = "trvm.world.v1"
    kind = "wrl_source"
    id_field = "semantic_artifact_id"

    def validate_subject(self, source: Path, subject: object) -> Document:
        subject = super().validate_subject(source, subject)
        if normalize_safe_path(subject.get("path")) is None:
            raise Refusal(
                RefusalCode.SUBJECT_PATH, 'The subject\'s "path" must stay inside the environment.'
            )
        text = read_member(source, subject["path"], RefusalCode.SUBJECT_MISSING)
        if not text.strip():
            raise Refusal(RefusalCode.SUBJECT_EMPTY, f"{subject['path']} is empty.")
        if b"profile " not in text:
            raise Refusal(
                RefusalCode.SUBJECT_NO_PROFILE, f"{subject['path']} needs a profile line."
            )
        return subject

    def recompute_subject_identity(self, source: Path, subject: Document) -> Subject:
        path = subject["path"]
        text = read_member(source, path, RefusalCode.SUBJECT_MISSING)
        member = PackageMember(
            text,
            get_portable_mode(
                require_regular_file(source, path, RefusalCode.SUBJECT_MISSING).stat()
            ),
        )
        return Subject({**subject, self.id_field: compute_world_id(text)}, {path: member})

    def _reopen_subject(self, tree: FileTree, subject: Document, package: Package) -> None:
        text = read_member(tree.root, subject.get("path"), RefusalCode.REOPEN_SUBJECT)
        if compute_world_id(text) != subject.get(self.id_field):
            raise Refusal(
                RefusalCode.REOPEN_SUBJECT_ID, "The world does not match semantic_artifact_id."
            )


class Repository(Substrate):
    """A repository in TRAAVIIS's snapshot format: text with LF line endings, and no symlinks."""

    profile = "residency.repository.v1"
    kind = "repository_snapshot"
    id_field = "snapshot_id"
    evaluable = True

    def validate_subject(self, source: Path, subject: object) -> Document:
        subject = super().validate_subject(source, subject)
        _, root = self._read_definition(source, subject)
        if not resolve_path_in_root(source, root, RefusalCode.SUBJECT_ROOT).is_dir():
            raise Refusal(RefusalCode.SUBJECT_MISSING, f"There is no directory {root} in {source}.")
        return subject

    def recompute_subject_identity(self, source: Path, subject: Document) -> Subject:
        definition, root = self._read_definition(source, subject)
        snapshot, files = self._build_snapshot(
            resolve_path_in_root(source, root, RefusalCode.SUBJECT_ROOT), definition
        )
        entry = {**omit_keys(subject, "snapshot_def"), self.id_field: snapshot[self.id_field]}
        members = {f"{root}/{path}": member for path, member in files.items()}
        members["snapshot.json"] = PackageMember(encode_pretty_json(snapshot))
        return Subject({**entry, "snapshot": "snapshot.json", "root": root}, members, root)

    def _read_definition(self, source: Path, subject: Document) -> tuple[Document, str]:
        definition = self.read_source(source, subject.get("snapshot_def"), RefusalCode.SUBJECT_DEF)
        return definition, definition.get("root", "subject")

    def _build_snapshot(
        self, subject_directory: Path, definition: Document
    ) -> tuple[Document, dict[str, PackageMember]]:
        tree = FileTree(subject_directory)
        links = [
            path for path, stat_result in tree.entries.items() if stat.S_ISLNK(stat_result.st_mode)
        ]
        # TRAAVIIS ignores symlinks to directories, so its environments may contain them.
        present_paths = tree.entries.keys() - {
            path for path in links if (subject_directory / path).is_dir()
        }
        _require_matching_includes(
            get_string_list(definition, "include", RefusalCode.SUBJECT_DEF), present_paths
        )
        snapshot = snapshots.build_classic_snapshot(tree, "", definition, RefusalCode.SUBJECT_DEF)
        snapshots.require_portable_modes(snapshot, RefusalCode.SUBJECT_DEF)
        if irregular_paths := sorted(
            p for p in present_paths if not stat.S_ISREG(tree.entries[p].st_mode)
        ):
            raise Refusal(
                RefusalCode.SUBJECT_MISSING,
                f"A {self.profile} subject must not contain symlinks.",
                paths=irregular_paths,
            )
        snapshots.require_utf8_files(tree, "", snapshot, RefusalCode.SUBJECT_NOT_TEXT)
        return snapshot, {
            path: PackageMember(
                f"{subject_directory}/{path}",
                get_portable_mode(stat_result),
                tree.get_hashes(path).raw,
            )
            for path, stat_result in tree.entries.items()
            if path in present_paths
        }

    def _reopen_subject(self, tree: FileTree, subject: Document, package: Package) -> None:
        snapshot = read_document(tree.root, subject.get("snapshot"), RefusalCode.REOPEN_SUBJECT)
        if not has_valid_content_id("snap", snapshot) or snapshot[self.id_field] != subject.get(
            self.id_field
        ):
            raise Refusal(RefusalCode.REOPEN_SUBJECT_ID, "The snapshot was changed after packing.")
        if (root := normalize_safe_path(subject.get("root"))) is None:
            raise Refusal(
                RefusalCode.REOPEN_SUBJECT, "The subject's root must stay inside the package."
            )
        self._verify_subject_files(tree, root, snapshot, package)

    def _verify_subject_files(
        self, tree: FileTree, root: str, snapshot: Document, package: Package
    ) -> None:
        snapshots.require_portable_modes(snapshot, RefusalCode.REOPEN_SUBJECT)
        rebuilt_snapshot = snapshots.build_classic_snapshot(
            tree, root, snapshot, RefusalCode.REOPEN_SUBJECT
        )
        snapshots.require_matching_listing(
            rebuilt_snapshot, snapshot, RefusalCode.REOPEN_SUBJECT_BYTES
        )
        if rebuilt_snapshot[self.id_field] != snapshot[self.id_field]:
            raise Refusal(RefusalCode.REOPEN_SUBJECT_BYTES, "The files do not match snapshot_id.")

    def build_entry_points(self, package: Package) -> dict[str, PackageMember]:
        if len(package.tasks) != 1:
            return {}
        environment, (task,) = package.environment, package.tasks.values()
        rewards = {entry["reward_id"]: entry["path"] for entry in environment["rewards"]}
        bundle = {
            "eval_bundle_version": "traaviis.eval-bundle.v1",
            "task": environment["tasks"][0]["path"],
            "reward": rewards[task["reward_id"]],
            "snapshot": "snapshot.json",
            "subject": environment["subject"]["root"],
        }
        return {"bundle.json": PackageMember(encode_pretty_json(bundle))}


class ExactRepository(Repository):
    """A byte-exact repository, with modes and symlinks, for tasks in the strict profile."""

    profile = "travis.repository.v2"

    def read_source(self, source: Path, name: object, code: str) -> Document:
        """Also reject unknown and duplicate keys, which would silently change scores."""
        document = super().read_source(source, name, code)
        error_code, keys = _SOURCE_DOCUMENT_SCHEMAS[code]
        allowed_keys = sorted(
            [*keys.split(), "substrate_profile", "name", "description", "metadata"]
        )
        if unknown_keys := document.keys() - {*allowed_keys, *ID_FIELDS.values()}:
            raise Refusal(
                error_code, f'{name} has the unknown key "{min(unknown_keys)}".', known=allowed_keys
            )
        try:
            parse_json_config(read_member(source, name, code).decode("utf-8-sig"), Path(str(name)))
        except TravisError as error:
            raise Refusal(error_code, error.message) from None
        return document

    def _build_snapshot(
        self, subject_directory: Path, definition: Document
    ) -> tuple[Document, dict[str, PackageMember]]:
        exclusions = [
            ".git",
            ".git/*",
            *get_string_list(definition, "exclusions", RefusalCode.SUBJECT_DEF),
        ]
        included_paths = get_string_list(definition, "include", RefusalCode.SUBJECT_DEF)
        included_path_set = set(included_paths)
        entries = {
            p: s
            for p, s in walk_files(subject_directory).items()
            if p in included_path_set or not matches_any_glob(p, exclusions)
        }
        _require_matching_includes(
            included_paths if "include" in definition else list(entries), set(entries)
        )
        listing, members = snapshots.build_exact_listing(subject_directory, entries)
        revision = {"base_revision": definition.get("base_revision")}
        return add_content_id(
            "snap", {"snapshot_version": snapshots.EXACT_SNAPSHOT_VERSION, **listing, **revision}
        ), members

    def _verify_subject_files(
        self, tree: FileTree, root: str, snapshot: Document, package: Package
    ) -> None:
        snapshots.verify_exact_snapshot(tree, root, snapshot, RefusalCode.REOPEN_SUBJECT_BYTES)
        for task in package.tasks.values():
            verify_hidden_tests(tree, task, RefusalCode.REOPEN_HIDDEN_BYTES)

    def check_task(self, task: Document, reward: Document) -> None:
        super().check_task(task, reward)
        parse_task_config(task)
        check_signals(task, reward)

    def bind_task(self, source: Path, task: Document) -> tuple[Document, dict[str, PackageMember]]:
        return bind_hidden_tests(source, task)


def _require_matching_includes(included_paths: list[str], present_paths: set[str]) -> None:
    if not included_paths:
        raise Refusal(RefusalCode.SUBJECT_EMPTY, "The snapshot definition includes no file.")
    if set(included_paths) != present_paths:
        raise Refusal(
            RefusalCode.SUBJECT_DRIFT,
            'In the snapshot definition, "include" must list exactly the subject\'s files.',
            declared_only=sorted(set(included_paths) - present_paths),
            present_only=sorted(present_paths - set(included_paths)),
        )


SUBSTRATES = {s.profile: s for s in (World(), Repository(), ExactRepository())}


def get_substrate(environment: Document) -> Substrate:
    profile = environment.get("substrate_profile")
    if not isinstance(profile, str) or profile not in SUBSTRATES:
        raise Refusal(
            RefusalCode.UNKNOWN_SUBSTRATE,
            f"{profile!r} is not a known substrate.",
            known=list(SUBSTRATES),
        )
    return SUBSTRATES[profile]
