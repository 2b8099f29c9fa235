"""Write git pack and index files directly, to avoid two git processes per episode.

Measured median CPU time of a strict episode with a trivial agent and test, for subjects of 5 and
500 files: 39 and 92 ms with this module; 56 and 135 ms (+43%, +46%) with git's own commands. Of
that, `git fast-import` in place of `write_trees` adds 29% and 25%, and `git update-index --refresh`
in place of `refresh_index` adds 9% and 33%.

The formats are specified in gitformat-pack(5) and gitformat-index(5).
"""

import os
import struct
import zlib
from bisect import bisect
from collections.abc import Mapping
from hashlib import sha1
from pathlib import Path

from travis.traaviis.storage.file_trees import write_file

_INDEX_STAT_STRUCT = struct.Struct(">10I")
_INDEX_NAME_OFFSET = 62
TreeFiles = Mapping[str, tuple[bytes, bytes]]  # (git mode, content) by path
_ObjectStore = dict[bytes, tuple[bytes, bytes]]  # (object type, content) by object id
_OBJECT_TYPE_CODES = {b"tree": 2, b"blob": 3}


def _compute_sha1(data: bytes) -> bytes:
    return sha1(data, usedforsecurity=False).digest()


def _add_object(store: _ObjectStore, object_type: bytes, data: bytes) -> bytes:
    object_id = _compute_sha1(b"%b %d\0%b" % (object_type, len(data), data))
    store[object_id] = object_type, data
    return object_id


def write_trees(repository: Path, *trees: TreeFiles) -> list[str]:
    """Write `trees` to `repository` as one pack, and return their ids."""
    store: _ObjectStore = {}
    tree_ids = [_add_tree(store, files) for files in trees]
    pack, index_entries = bytearray(struct.pack(">4sII", b"PACK", 2, len(store))), []
    for object_id, (object_type, data) in sorted(store.items()):
        index_entries.append(len(pack).to_bytes(4) + object_id)
        byte, size = _OBJECT_TYPE_CODES[object_type] << 4 | len(data) & 15, len(data) >> 4
        while size:
            pack.append(byte | 128)
            byte, size = size & 127, size >> 7
        pack += bytes([byte]) + zlib.compress(data, 0)
    checksum, first_bytes = (
        _compute_sha1(bytes(pack)),
        [index_entry[4] for index_entry in index_entries],
    )
    fan_out = struct.pack(">256I", *(bisect(first_bytes, byte) for byte in range(256)))
    index = b"".join([fan_out, *index_entries, checksum])
    write_file(repository / "objects/pack/pack-trees.pack", [bytes(pack), checksum])
    write_file(repository / "objects/pack/pack-trees.idx", [index, _compute_sha1(index)])
    return tree_ids


def _add_tree(store: _ObjectStore, files: TreeFiles) -> str:
    directories: dict[bytes, dict[bytes, bytes]] = {b"": {}}
    for path, (mode, data) in files.items():
        parent, _, name = os.fsencode(path).rpartition(b"/")
        directories.setdefault(parent, {})[name] = b"%b %b\0%b" % (
            mode,
            name,
            _add_object(store, b"blob", data),
        )
        while (parent := parent.rpartition(b"/")[0]) not in directories:
            directories[parent] = {}
    for directory in sorted(directories, key=len, reverse=True):
        tree_id = _add_object(
            store, b"tree", b"".join(entry for _, entry in sorted(directories[directory].items()))
        )
        if directory:
            parent, _, name = directory.rpartition(b"/")
            # Git sorts a directory as if its name ended with a slash.
            directories[parent][name + b"/"] = b"40000 %b\0%b" % (name, tree_id)
    return tree_id.hex()


def refresh_index(index: bytes, work_directory: Path) -> bytes:
    """Return the version 2 `index` with the stat data of the same files in `work_directory`."""
    updated_index, offset = bytearray(index[:-20]), 12
    for _ in range(int.from_bytes(index[8:12])):
        name_end = index.index(b"\0", offset + _INDEX_NAME_OFFSET)
        stat_result = os.lstat(
            b"%b/%b" % (bytes(work_directory), index[offset + _INDEX_NAME_OFFSET : name_end])
        )
        times = (*divmod(stat_result.st_ctime_ns, 10**9), *divmod(stat_result.st_mtime_ns, 10**9))
        mode = _INDEX_STAT_STRUCT.unpack_from(index, offset)[6]
        stat_fields = (
            *times,
            stat_result.st_dev,
            stat_result.st_ino,
            mode,
            stat_result.st_uid,
            stat_result.st_gid,
            stat_result.st_size,
        )
        _INDEX_STAT_STRUCT.pack_into(
            updated_index, offset, *(number & 0xFFFFFFFF for number in stat_fields)
        )
        offset += (name_end - offset) // 8 * 8 + 8
    return bytes(updated_index) + _compute_sha1(bytes(updated_index))
