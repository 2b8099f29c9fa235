"""Pack an authored environment into a self-contained, content-addressed package."""

import posixpath
from collections.abc import Mapping
from pathlib import Path

from travis.traaviis import bundles
from travis.traaviis.admission import ENVIRONMENT_FILE, Package, Subject, Substrate
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import (
    Document,
    encode_pretty_json,
    get_field,
    get_string_list,
    omit_keys,
    read_document,
)
from travis.traaviis.storage.content_ids import ID_FIELDS, add_content_id
from travis.traaviis.storage.file_trees import PackageMember, get_portable_mode, write_file
from travis.traaviis.storage.safe_paths import (
    normalize_safe_path,
    read_member,
    require_regular_file,
)
from travis.traaviis.storage.temp_directories import require_empty_directory, stage_directory
from travis.traaviis.substrates import get_substrate
from travis.traaviis.wrl.compiler import compute_world_id

ENVIRONMENT_VERSION = "traaviis.environment.v1"
_GENERATED_FILES = (ENVIRONMENT_FILE, "bundle.json", "snapshot.json", bundles.BUNDLE_MANIFEST_FILE)
_DUPLICATE_REFERENCE_CODES = {
    "task": RefusalCode.TASK_DUPLICATE_REF,
    "reward": RefusalCode.REWARD_DUPLICATE_REF,
}
_DUPLICATE_ID_CODES = {
    "task": RefusalCode.TASK_DUPLICATE_ID,
    "reward": RefusalCode.REWARD_DUPLICATE_ID,
}
_DISTRIBUTION_LIST_KEYS = ("documentation", "screenshots", "assets")


def pack(source: Path, destination: Path) -> Document:
    """Pack `source` into `destination` atomically, and verify the written files.

    Return a report that includes `env_id` and `bundle_id`, or raise `Refusal`.
    """
    source_environment = read_document(source, "env.json", RefusalCode.ENV_MISSING)
    if source_environment.get("environment_version") != ENVIRONMENT_VERSION:
        raise Refusal(
            RefusalCode.ENV_VERSION, f'"environment_version" must be "{ENVIRONMENT_VERSION}".'
        )
    _require_id_absent(source_environment, "env_id", "env.json")
    substrate = get_substrate(source_environment)
    substrate.read_source(source, "env.json", RefusalCode.ENV_MISSING)
    require_empty_directory(destination)
    environment, members = _build_package(source, source_environment, substrate)
    manifest = bundles.build_manifest(environment["env_id"], members)
    with stage_directory(destination) as staging_directory:
        for path, member in members.items():
            write_file(f"{staging_directory}/{path}", member.stream(), member.mode)
        write_file(staging_directory / bundles.BUNDLE_MANIFEST_FILE, [encode_pretty_json(manifest)])
        verification_report = bundles.verify_bundle(staging_directory)
        for key, code in (
            ("bundle_id", RefusalCode.REOPEN_BUNDLE_ID),
            ("env_id", RefusalCode.REOPEN_ENV_ID),
        ):
            if verification_report[key] != manifest[key]:
                raise Refusal(code, f"The written package has a different {key}.")
    return {
        "env_id": environment["env_id"],
        "bundle_id": manifest["bundle_id"],
        "bundle_manifest": bundles.BUNDLE_MANIFEST_FILE,
        "substrate_profile": substrate.profile,
        "subject": {substrate.id_field: environment["subject"][substrate.id_field]},
        **{key: environment[key] for key in ("tasks", "rewards", "distribution")},
        "files": sorted([*members, bundles.BUNDLE_MANIFEST_FILE]),
        "directory": str(destination.absolute()),
        "reopened": True,
        "runnable": "bundle.json" in members,
    }


def _build_package(
    source: Path, source_environment: Document, substrate: Substrate
) -> tuple[Document, dict[str, PackageMember]]:
    """Return the environment document and the package members, without writing any file."""
    task_names = _parse_references(source_environment, "task")
    splits = _parse_splits(source_environment, task_names)
    rewards = {
        name: substrate.read_source(source, name, RefusalCode.REWARD_MISSING)
        for name in _parse_references(source_environment, "reward")
    }
    tasks = {
        name: substrate.read_source(source, name, RefusalCode.TASK_MISSING) for name in task_names
    }
    for name, task in tasks.items():
        try:
            if (reward := rewards.get(str(task.get("reward_spec")))) is not None:
                substrate.check_task(task, reward)
        except Refusal as error:
            error.detail["files"] = [name, task["reward_spec"]]
            raise
    subject = substrate.recompute_subject_identity(
        source, substrate.validate_subject(source, source_environment.get("subject"))
    )
    members = dict(subject.members)
    reward_entries = _assign_content_ids(rewards, "reward", "rew", members)
    for name, task in tasks.items():
        _require_id_absent(task, "task_id", name)
        task = _bind_task_references(task, name, rewards, subject, substrate.id_field)
        tasks[name], files = substrate.bind_task(
            source, _add_pinned_world_ids(source, task, subject)
        )
        if subject.members.keys() & files.keys():
            raise Refusal(RefusalCode.MEMBER_COLLISION, f"The files of {name} overlap the subject.")
        members |= files
    task_entries = _assign_content_ids(tasks, "task", "task", members)
    environment = {
        **{key: source_environment[key] for key in ("environment_version", "substrate_profile")},
        **{key: source_environment.get(key) for key in ("name", "description")},
        "distribution": _build_distribution(source, source_environment, members),
        "subject": subject.entry,
        "tasks": task_entries,
        "rewards": reward_entries,
        "profiles": get_field(source_environment, "profiles", dict, RefusalCode.ENV_MALFORMED),
        "splits": {n: sorted(tasks[t]["task_id"] for t in names) for n, names in splits.items()},
    }
    package = Package(
        add_content_id("env", environment),
        {task["task_id"]: task for task in tasks.values()},
        {reward["reward_id"]: reward for reward in rewards.values()},
    )
    substrate.verify_closure(package)
    members[ENVIRONMENT_FILE] = PackageMember(encode_pretty_json(package.environment))
    return package.environment, members | substrate.build_entry_points(package)


def _require_id_absent(document: Document, key: str, name: str) -> None:
    if key in document:
        raise Refusal(
            RefusalCode.SOURCE_PREBOUND, f'Remove "{key}" from {name}: packing derives it.'
        )


def _parse_references(source_environment: Document, document_kind: str) -> list[str]:
    names = get_string_list(source_environment, document_kind + "s", RefusalCode.ENV_MALFORMED)
    if len(set(names)) != len(names):
        raise Refusal(
            _DUPLICATE_REFERENCE_CODES[document_kind], f"env.json lists a {document_kind} twice."
        )
    return names


def _parse_splits(source_environment: Document, task_names: list[str]) -> dict[str, list[str]]:
    declared_splits = get_field(source_environment, "splits", dict, RefusalCode.ENV_MALFORMED)
    splits = {
        name: get_string_list(declared_splits, name, RefusalCode.ENV_MALFORMED)
        for name in declared_splits
    }
    for name, members in splits.items():
        if unlisted_tasks := sorted(set(members).difference(task_names)):
            message = f'The split {name} has members that are not in "tasks".'
            raise Refusal(RefusalCode.SPLIT_UNRESOLVED, message, members=unlisted_tasks)
        if len(set(members)) != len(members):
            raise Refusal(RefusalCode.SPLIT_DUPLICATE, f"The split {name} lists a task twice.")
    return splits


def _assign_content_ids(
    documents: dict[str, Document],
    document_kind: str,
    id_prefix: str,
    members: dict[str, PackageMember],
) -> list[Document]:
    """Add an id to each of `documents`, add it to `members`, and return the manifest entries."""
    id_field, paths = ID_FIELDS[id_prefix], {}
    for name, document in documents.items():
        _require_id_absent(document, id_field, name)
        document = documents[name] = add_content_id(id_prefix, document)
        if document[id_field] in paths:
            raise Refusal(
                _DUPLICATE_ID_CODES[document_kind], f"{name} duplicates another {document_kind}."
            )
        path = paths[document[id_field]] = posixpath.basename(normalize_safe_path(name) or name)
        if path in members or path in _GENERATED_FILES:
            raise Refusal(
                RefusalCode.MEMBER_COLLISION, f"The package already has a {path}. Rename {name}."
            )
        members[path] = PackageMember(encode_pretty_json(document))
    return [{"path": paths[content_id], id_field: content_id} for content_id in sorted(paths)]


def _bind_task_references(
    task: Document, name: str, rewards: Mapping[str, Document], subject: Subject, id_field: str
) -> Document:
    if (reward := rewards.get(str(task.get("reward_spec")))) is None:
        raise Refusal(
            RefusalCode.TASK_UNBOUND, f'"reward_spec" in {name} must be a reward in env.json.'
        )
    reference = omit_keys(
        get_field(task, "subject", dict, RefusalCode.TASK_MALFORMED), "snapshot_def"
    )
    return {
        **omit_keys(task, "reward_spec"),
        "reward_id": reward["reward_id"],
        "subject": {**reference, id_field: subject.entry[id_field]},
    }


def _add_pinned_world_ids(source: Path, task: Document, subject: Subject) -> Document:
    """Return `task` with the current id of each pinned world as its `before_id`."""
    policy = get_field(task, "identity_policy", dict, RefusalCode.TASK_MALFORMED)
    pins = dict(get_field(policy, "must_remain", dict, RefusalCode.TASK_MALFORMED))
    for label in pins:
        pin = get_field(pins, label, dict, RefusalCode.TASK_MALFORMED)
        _require_id_absent(pin, "before_id", f"the pin {label}")
        text = read_member(
            source / subject.root, pin.get("path"), RefusalCode.POLICY_TARGET_MISSING
        )
        pins[label] = {**pin, "before_id": compute_world_id(text)}
    return {**task, "identity_policy": {**policy, "must_remain": pins}} if pins else task


def _build_distribution(
    source: Path, source_environment: Document, members: dict[str, PackageMember]
) -> Document | None:
    """Add the distribution files to `members`, and return their normalized listing."""
    error_code = RefusalCode.DISTRIBUTION_MALFORMED
    declared_distribution = get_field(source_environment, "distribution", dict, error_code)
    if unknown_keys := sorted(
        omit_keys(declared_distribution, *_DISTRIBUTION_LIST_KEYS, "entrypoint")
    ):
        raise Refusal(error_code, '"distribution" has unknown keys.', keys=unknown_keys)
    asset_members: dict[str, PackageMember] = {}
    listing: Document = {}
    for key in (
        key for key in _DISTRIBUTION_LIST_KEYS if declared_distribution.get(key) is not None
    ):
        paths = [
            _add_asset(source, name, members, asset_members)
            for name in get_string_list(declared_distribution, key, error_code)
        ]
        listing[key] = sorted(paths)
    if declared_distribution.get("entrypoint") is not None:
        listing["entrypoint"] = normalize_safe_path(
            get_field(declared_distribution, "entrypoint", str, error_code)
        )
        if listing["entrypoint"] not in listing.get("documentation", ()):
            raise Refusal(
                RefusalCode.DISTRIBUTION_ENTRYPOINT, 'The entrypoint must be in "documentation".'
            )
    members |= asset_members
    return listing or None


def _add_asset(
    source: Path,
    name: str,
    existing_members: Mapping[str, PackageMember],
    asset_members: dict[str, PackageMember],
) -> str:
    if (path := normalize_safe_path(name)) is None:
        raise Refusal(
            RefusalCode.DISTRIBUTION_PATH_UNSAFE, f"{name} must stay inside the environment."
        )
    if path in existing_members or path in _GENERATED_FILES:
        raise Refusal(RefusalCode.DISTRIBUTION_COLLISION, f"The package already has a {path}.")
    if path in asset_members:
        raise Refusal(RefusalCode.DISTRIBUTION_DUPLICATE, f"{path} is listed twice.")
    file = require_regular_file(source, path, RefusalCode.DISTRIBUTION_MISSING)
    asset_members[path] = PackageMember(str(file), get_portable_mode(file.stat()))
    return path
