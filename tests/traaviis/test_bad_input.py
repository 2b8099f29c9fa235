"""Malformed, huge and deeply nested input raises `Refusal`, and memory use is bounded."""

import io
import json
import os
import shutil
import tarfile
import tracemalloc
import zipfile
from hashlib import sha256

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from support.evals import (
    EPISODE_OPTIONS,
    get_refusal_code,
    make_classic_scaffold,
    make_strict_scaffold,
    pack_scaffold,
    run_script_episode,
    set_json_value,
)
from travis.files import remove_tree
from travis.traaviis import bundles
from travis.traaviis.bundles import verify_bundle
from travis.traaviis.episodes import load_episode, save_episode
from travis.traaviis.kernel import get_profile
from travis.traaviis.pack import pack
from travis.traaviis.profiles.classic.patch_applier import apply_classic_patch
from travis.traaviis.refusal import Refusal
from travis.traaviis.replay import verify_episode
from travis.traaviis.storage import archives, canonical_json
from travis.traaviis.storage.file_hashing import hash_chunks, normalize_line_endings
from travis.traaviis.tasks import open_task
from travis.traaviis.wrl import lowering

INVALID_VALUES = (..., None, 7, "x", [[]], {"x": []})
SCAFFOLDS = [make_classic_scaffold, make_strict_scaffold]


def iter_key_paths(value, prefix=()):
    children = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, child in children:
        yield (*prefix, key)
        yield from iter_key_paths(child, (*prefix, key))


def iter_corruptions(file, values=INVALID_VALUES):
    """Yield after setting each key path of the JSON `file` to each of `values`."""
    original_bytes = file.read_bytes()
    for keys in iter_key_paths(json.loads(original_bytes)):
        for value in values:
            set_json_value(file, keys, value)
            yield
            file.write_bytes(original_bytes)


@pytest.mark.parametrize("scaffold", SCAFFOLDS)
def test_invalid_scaffold_value_never_crashes(tmp_path, scaffold):
    env, codes = scaffold(tmp_path / "env", {"f": "a\n"}), set()

    def pack_and_open():
        pack(env, tmp_path / "out")
        task = open_task(tmp_path / "out")
        get_profile(task).validate_task(task, EPISODE_OPTIONS)
        return task.signals, get_profile(task).build_prompt(task)

    for file in env.glob("*.json"):
        for _ in iter_corruptions(file):
            codes.add(get_refusal_code(pack_and_open))
            remove_tree(tmp_path / "out")
    assert codes >= {"ENV_MALFORMED", "REWARD_MALFORMED", "TASK_MALFORMED", "SUBJECT_DEF"}


def test_invalid_manifest_value_is_rejected(tmp_path):
    package = pack_scaffold(make_strict_scaffold(tmp_path / "env", {"f": ""}))
    codes = [
        get_refusal_code(verify_bundle, package)
        for _ in iter_corruptions(package / "TRAAVIIS_BUNDLE.json")
    ]
    assert all(code.startswith("BUNDLE_") for code in codes)


async def test_invalid_episode_value_never_crashes(tmp_path):
    package = pack_scaffold(make_strict_scaffold(tmp_path / "env", {"f": ""}))
    directory = save_episode(
        await trio.to_thread.run_sync(run_script_episode, package, "true"), tmp_path / "s"
    )
    files = [
        directory / "episode-bundle.json",
        directory / "receipt.json",
        *directory.glob("evidence/**/*.json"),
    ]
    for file in files:
        for _ in iter_corruptions(file, (..., 7, {"x": []})):
            report = await verify_episode(directory, EPISODE_OPTIONS)
            assert report["outcome"] != "closed" or file.name in (
                "episode-bundle.json",
                "trace.json",
            )
    assert not any(load_episode(directory).problems.values())


@pytest.mark.parametrize(
    "data", [b"[" * 10**6, b'{"a":' * 200 + b"1" + b"}" * 200, b"9" * 10**6, b"\xff", b"[]", None]
)
def test_deep_or_oversized_manifest_is_rejected(tmp_path, data):
    (tmp_path / "TRAAVIIS_BUNDLE.json").write_bytes(data or b"")
    if data is None:
        os.truncate(tmp_path / "TRAAVIIS_BUNDLE.json", 2**32)
    assert get_refusal_code(verify_bundle, tmp_path) == "BUNDLE_MALFORMED"


def build_tar(*entries):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, kind, size in entries:
            info = tarfile.TarInfo(name)
            info.type, info.size, info.linkname = kind, size, "target"
            stream.write(info.tobuf())
        archive.offset = stream.tell()
    return stream.getvalue()


def build_zip(*names, mode=0o644):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name in names:
            info = zipfile.ZipInfo(name)
            info.external_attr = mode << 16
            archive.writestr(info, "some text")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"neither", "UNREADABLE"),
        (build_zip("a")[:-9], "UNREADABLE"),
        (build_zip("a").replace(b"some", b"same"), "UNREADABLE"),
        (b"\x28\xb5\x2f\xfd" + b"x" * 99, "UNREADABLE"),
        (build_tar(("a", tarfile.GNUTYPE_LONGNAME, 2**32)), "UNREADABLE"),
        (build_zip("../a"), "UNSAFE"),
        (build_zip("/a"), "UNSAFE"),
        (build_zip("a", "a/b"), "UNSAFE"),
        (build_zip("a/" * 1500 + "b"), "UNSAFE"),
        (build_zip("link", mode=0o120777), "UNSAFE"),
        (build_tar(("./../a", tarfile.REGTYPE, 0)), "UNSAFE"),
        (build_tar(("a", tarfile.SYMTYPE, 0)), "UNSAFE"),
        (build_tar(("a", tarfile.LNKTYPE, 0)), "UNSAFE"),
        (build_tar(("a", tarfile.REGTYPE, 2**40)), "TOO_LARGE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_archive_is_rejected(tmp_path, data, code):
    (tmp_path / "archive").write_bytes(data)
    assert (
        get_refusal_code(archives.extract_archive, tmp_path / "archive", tmp_path / "out")
        == f"BUNDLE_ARCHIVE_{code}"
    )
    assert sorted(os.listdir(tmp_path)) == ["archive", "out"]


@pytest.mark.parametrize("archive_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_oversized_tar_header_is_rejected_before_reading(tmp_path, archive_format):
    with tarfile.open(tmp_path / "archive", "w:zst", format=archive_format) as archive:
        archive.addfile(tarfile.TarInfo("a" * 2**20))
    with pytest.raises(Refusal, match="a header is too large"):
        archives.extract_archive(tmp_path / "archive", tmp_path / "out")


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "bztar", "xztar", "zstdtar"])
def test_archive_from_another_tool_is_extracted(tmp_path, archive_format):
    package = pack_scaffold(make_strict_scaffold(tmp_path / "env", {"a": "1" * 10**5}))
    for root, base_directory in ((package, "."), (tmp_path, package.name)):
        archive = shutil.make_archive(tmp_path / "made", archive_format, root, base_directory)
        with archives.extract_to_temporary_directory(tmp_path / archive) as directory:
            assert verify_bundle(directory)["bundle_id"] == verify_bundle(package)["bundle_id"]


@pytest.mark.parametrize("name", ["a.zip", "a.tar.zst"])
def test_archive_round_trips_deterministically(tmp_path, name):
    env = make_strict_scaffold(tmp_path / "env", {"é/" + "long" * 40: "x", "run": ""})
    (env / "subject/run").chmod(0o775)
    package = pack_scaffold(env)
    first, second = (bundles.archive_bundle(package, tmp_path / name) for _ in range(2))
    assert first == second
    with archives.extract_to_temporary_directory(tmp_path / name) as directory:
        assert verify_bundle(directory)["bundle_id"] == verify_bundle(package)["bundle_id"]


@pytest.mark.parametrize("scaffold", SCAFFOLDS)
def test_peak_memory_is_independent_of_file_size(tmp_path, scaffold):
    def measure_peak_memory(directory, size):
        env = scaffold(directory, {"large": ""})
        os.truncate(env / "subject/large", size)
        tracemalloc.start()
        try:
            package = pack_scaffold(env)
            bundles.archive_bundle(package, directory / "a.tar.zst")
            save_episode(run_script_episode(package, "touch new"), directory / "saved")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(tmp_path / "a", 1) + 4 * 2**20 > measure_peak_memory(
        tmp_path / "b", 32 * 2**20
    )


@given(st.lists(st.sampled_from([b"\r", b"\n", b"a", b"\xc3", b"\xa9", b"\r\n"])))
def test_hashes_are_independent_of_chunk_boundaries(chunks):
    data = b"".join(chunks)
    text = data.decode(errors="ignore").encode() == data
    assert hash_chunks(chunks) == (
        sha256(data).hexdigest(),
        sha256(normalize_line_endings(data)).hexdigest(),
        text,
    )


scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text()


@given(st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(st.text(), v)), st.booleans())
def test_pretty_json_matches_standard_library(value, sort):
    expected = json.dumps(value, indent=2, ensure_ascii=False, sort_keys=sort) + "\n"
    assert canonical_json.encode_pretty_json(value, sort_keys=sort) == expected.encode()


WRL_TOKENS = (
    "[ ] ( ) { } , : * = \n pulser spinner a 2 every rotor= n= w= --sig--> ~~t~~> profile body"
)


@given(st.lists(st.sampled_from([*WRL_TOKENS.split(" "), " ", "[pulser:p](", "[a]"])).map("".join))
def test_arbitrary_wrl_raises_only_wrl_errors(text):
    assert (get_refusal_code(lowering.lower_world, text) or "WRL_").startswith("WRL_")


PATCH_LINES = b"--- a/f|+++ b/f|--- /dev/null|@@ -1 +1 @@|@@ -0,0 +1 @@|@@|-a|+b| a|\\|".split(b"|")


@given(st.lists(st.sampled_from(PATCH_LINES)).map(b"\n".join))
def test_arbitrary_patch_changes_only_named_files(patch):
    assert set(apply_classic_patch(patch, {"f": b"a\n"}.get) or ()) <= {"f"}
