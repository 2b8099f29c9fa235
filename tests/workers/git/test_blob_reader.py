import psutil

from support import make_repo
from travis.workers.git.blob_reader import BlobReader

FILES = {"a b": b"1 blob 2\n", "dir/empty": b"", "new\nline": b"\0\xff", "large": b"x" * 200_000}


def test_files_are_read_by_one_process_that_ends_with_the_reader(tmp_path):
    def list_children():
        return set(psutil.Process().children()) - earlier_children

    earlier_children = set(psutil.Process().children())
    reader = BlobReader(make_repo(tmp_path, FILES), "HEAD")
    assert {path: reader.read_file(path) for path in FILES} == FILES
    assert len(list_children()) == 1
    for path in ("dir", "absent 1", "../outside", "nul\0", ""):
        assert (reader.read_file(path), reader.read_file("a b")) == (None, FILES["a b"])
    del reader
    assert not list_children()
