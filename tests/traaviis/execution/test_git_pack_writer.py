import os

from hypothesis import given, settings
from hypothesis import strategies as st

from support import make_repo, run_git, write_files
from support.evals import make_strict_scaffold, pack_scaffold, run_script_episode
from travis.traaviis.execution.git_pack_writer import write_trees

_NAMES = st.sampled_from(["a", "a.b", "a-", "a0", "é", "b c"])
_PATHS = st.sets(st.lists(_NAMES, min_size=1, max_size=4).map("/".join), min_size=1, max_size=8)


@settings(max_examples=15)
@given(_PATHS)
def test_tree_id_matches_git(tmp_path_factory, paths):
    files = {p: p.encode() for p in paths if not any(q.startswith(p + "/") for q in paths)}
    repo = make_repo(tmp_path_factory.mktemp("repo"), files)
    run_git(repo, "init", "--bare", "store")
    trees = [{p: (b"100644", data * size) for p, data in files.items()} for size in (1, 0, 9000)]
    tree_id, _, large_tree_id = write_trees(repo / "store", *trees)
    assert tree_id == run_git(repo, "rev-parse", "HEAD^{tree}")
    run_git(repo / "store", "fsck", "--full", "--strict")
    path = min(files)
    assert run_git(repo / "store", "cat-file", "blob", f"{large_tree_id}:{path}") == path * 9000


def test_cached_checkout_matches_first_checkout(tmp_path):
    files = {name * size: "1\n" for name in "é/a b"[::2] for size in range(1, 10)} | {"d/e": ""}
    scaffold = make_strict_scaffold(tmp_path / "e", files | {"link": ""})
    (scaffold / "subject/link").unlink()
    os.symlink("d/e", scaffold / "subject/link")
    write_files(scaffold / "subject", files)
    package = pack_scaffold(scaffold)
    # diff-files trusts the index, and so lists every file whose entry is stale.
    script = "git diff-files; git fsck 2>&1; git log --format=%H; echo 2 > a; git status --short"
    first, second = (run_script_episode(package, script).submission.stdout for _ in range(2))
    assert first == second
    assert first.splitlines()[1:] == [b" M a"]
