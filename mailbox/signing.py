"""Ed25519 signatures over packets and verdicts."""

import hashlib
import os
from pathlib import Path

import msgspec
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from travis.files import acquire_file_lock, write_atomically
from travis.mailbox.records import Message, Verdict


class Signer:
    def __init__(self, seed: bytes | None = None) -> None:
        self._signing_key = SigningKey(seed or os.urandom(32))
        self.public_key = bytes(self._signing_key.verify_key).hex()

    def sign[Signed: (Message, Verdict)](self, record: Signed) -> Signed:
        record = msgspec.structs.replace(record, key=self.public_key)
        return msgspec.structs.replace(
            record, signature=self._signing_key.sign(_encode_canonical(record)).signature.hex()
        )


def load_installation_signer(store_directory: Path) -> Signer:
    path = store_directory / "gate.key"
    with acquire_file_lock(store_directory / "gate.lock", timeout_seconds=30):
        if not path.exists():
            write_atomically(path, os.urandom(32))
    return Signer(path.read_bytes())


def has_valid_signature(record: Message | Verdict) -> bool:
    """Return whether `record.signature` is valid for `record.key` and the current fields."""
    try:
        key = VerifyKey(bytes.fromhex(record.key or ""))
        key.verify(_encode_canonical(record), bytes.fromhex(record.signature or ""))
    except CryptoError, ValueError:
        return False
    return True


def compute_chain_hash(message: Message) -> str:
    """Return the hash that the dispatch's next message stores as `previous`."""
    return hashlib.sha256(_encode_canonical(message)).hexdigest()


def _encode_canonical(record: Message | Verdict) -> bytes:
    # Normalize to the form that is read back from the store: 1 in a float field becomes 1.0.
    fields = msgspec.to_builtins(msgspec.convert(msgspec.to_builtins(record), type(record)))
    del fields["signature"], fields["updated_at"]
    return msgspec.json.encode({record.table: _drop_null_fields(fields)}, order="sorted")


def _drop_null_fields(value: object) -> object:
    """Omit null fields, so that adding a field that defaults to None keeps signatures valid."""
    if isinstance(value, list):
        return list(map(_drop_null_fields, value))
    if isinstance(value, dict):
        return {key: _drop_null_fields(item) for key, item in value.items() if item is not None}
    return value
