import os
from pathlib import Path

import pytest

from travis.files import remove_tree


def test_remove_tree_removes_unreadable_directories(tmp_path: Path) -> None:
    (tmp_path / "tree/inner").mkdir(parents=True)
    (tmp_path / "tree/inner/file").touch()
    (tmp_path / "tree/inner").chmod(0)
    (tmp_path / "tree").chmod(0o500)
    remove_tree(tmp_path / "tree")
    assert not (tmp_path / "tree").exists()


def test_remove_tree_does_not_follow_symlinks(tmp_path: Path) -> None:
    (tmp_path / "target").mkdir()
    (tmp_path / "target/file").touch()
    (tmp_path / "link").symlink_to("target")
    remove_tree(tmp_path / "link")
    assert not (tmp_path / "link").is_symlink()
    assert (tmp_path / "target/file").exists()


def test_remove_tree_accepts_special_and_missing_files(tmp_path: Path) -> None:
    os.mkfifo(tmp_path / "fifo")
    for name in ("fifo/below", "fifo", "missing"):
        remove_tree(tmp_path / name)
    assert not (tmp_path / "fifo").exists()


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write to a read-only directory")
def test_remove_tree_raises_if_path_remains(tmp_path: Path) -> None:
    (tmp_path / "parent/tree").mkdir(parents=True)
    (tmp_path / "parent").chmod(0o500)
    with pytest.raises(PermissionError):
        remove_tree(tmp_path / "parent/tree")
