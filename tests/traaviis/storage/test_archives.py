import io
import random

import pytest
import zstandard

from support.evals import get_refusal_code
from travis.traaviis.storage.archives import read_archive_members, write_tar

FILES = {name: random.Random(name).randbytes(2**17 - 512) for name in "abc"}


@pytest.fixture
def tar_bytes():
    archive = io.BytesIO()
    write_tar(((name, 0o644, io.BytesIO(data)) for name, data in FILES.items()), archive)
    return zstandard.decompress(archive.getvalue(), max_output_size=2**20)


def test_archive_with_several_zstd_frames_is_read(tmp_path, tar_bytes):
    frames = map(zstandard.compress, (tar_bytes[:1000], tar_bytes[1000:]))
    (tmp_path / "a").write_bytes(b"".join(frames))
    assert read_archive_members(tmp_path / "a", FILES) == FILES


@pytest.mark.parametrize("size", [10, 2**17 + 100, 2**18 + 100])
def test_truncated_zstd_archive_is_rejected(tmp_path, tar_bytes, size):
    (tmp_path / "a").write_bytes(zstandard.compress(tar_bytes)[:size])
    code = get_refusal_code(read_archive_members, tmp_path / "a", FILES)
    assert code == "BUNDLE_ARCHIVE_UNREADABLE"


def test_oversized_zstd_window_is_rejected(tmp_path, tar_bytes):
    parameters = zstandard.ZstdCompressionParameters(window_log=28)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    (tmp_path / "a").write_bytes(compressor.compress(tar_bytes) + compressor.flush())
    code = get_refusal_code(read_archive_members, tmp_path / "a", FILES)
    assert code == "BUNDLE_ARCHIVE_UNREADABLE"
