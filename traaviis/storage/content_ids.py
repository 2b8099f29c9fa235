"""Compute content ids: a prefix, a hyphen, and the SHA-256 of a document's canonical JSON."""

from hashlib import sha256

from travis.traaviis.storage.canonical_json import Document, encode_canonical_json, omit_keys

# Maps each id prefix to the field that stores the id.
ID_FIELDS = {
    "env": "env_id",
    "bundle": "bundle_id",
    "snap": "snapshot_id",
    "task": "task_id",
    "rew": "reward_id",
    "episode": "episode_id",
    "trace": "trace_id",
    "patch": "patch_id",
    "finding": "finding_id",
    "sem": "semantic_artifact_id",
}
# The hashed keys, by prefix. For other prefixes, every key except the id is hashed.
_HASHED_KEYS = {
    "env": "environment_version substrate_profile subject tasks rewards profiles splits",
    "bundle": "bundle_version env_id members",
    "trace": "trace_version events",
    "episode": "episode_version substrate_profile task_id reward_id subject trace_id outputs"
    " verification verification_evidence verifier_versions reward status validity replayability"
    " execution_facts",
}
_EVENT_KEYS = (
    "command cwd environment_keys exit_code stdout_digest stderr_digest files_created_digest"
    " files_modified_digest files_deleted_digest file_modes_changed_digest result_file_digest"
    " policy_violations_digest"
)


def digest_bytes(data: bytes) -> str:
    return "sha256:" + sha256(data).hexdigest()


def digest_json(value: object) -> str:
    return digest_bytes(encode_canonical_json(value))


def compute_content_id(id_prefix: str, document: Document) -> str:
    """Return the id of `document`, ignoring any id that it declares."""
    hashed_fields = omit_keys(document, ID_FIELDS[id_prefix])
    if id_prefix in _HASHED_KEYS:
        hashed_fields = _select_keys(hashed_fields, _HASHED_KEYS[id_prefix])
    if id_prefix == "trace":
        hashed_fields["events"] = [
            _select_keys(event, _EVENT_KEYS) for event in hashed_fields["events"]
        ]
    return f"{id_prefix}-{sha256(encode_canonical_json(hashed_fields)).hexdigest()}"


def add_content_id(id_prefix: str, document: Document) -> Document:
    return {**document, ID_FIELDS[id_prefix]: compute_content_id(id_prefix, document)}


def has_valid_content_id(id_prefix: str, document: Document) -> bool:
    return document.get(ID_FIELDS[id_prefix]) == compute_content_id(id_prefix, document)


def _select_keys(document: Document, keys: str) -> Document:
    return {key: document[key] for key in keys.split() if key in document}
