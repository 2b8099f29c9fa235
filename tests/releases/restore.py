"""Restores a release's golden data under another root, as if the release had written it there.

The path encodings and column names below are those of the stored data. They must not follow later
changes to Travis.
"""

import hashlib
import json
import os
import re
import sqlite3
import tarfile
from contextlib import closing

UNSIGNED_PATH_COLUMNS = {
    "runs": ["objective", "repository"],
    "tasks": ["launch"],
    "workers": ["launch", "workspace", "session_path"],
}
# Above Linux's PID_MAX_LIMIT, so a recorded pid cannot name a process of this machine.
UNUSED_PID = 2**22 + 1


def hash_path(path):
    return hashlib.sha256(os.fsencode(path)).hexdigest()


def encode_paths(root):
    """Return each form in which the stored data refers to `root`."""
    return [
        root,
        root.replace("/", "-"),  # session directories
        hash_path(f"{root}/project"),  # the owner of project memory
        hash_path(f"{root}/project")[:16],  # the parent directory of worktrees
        hash_path(f"{root}/review-tools")[:10],  # the directory of an installed package
    ]


def make_relocator(old_root, new_root):
    """Return a function that replaces each form of `old_root` in a string."""
    replacements = dict(zip(encode_paths(old_root), encode_paths(new_root), strict=True))
    pattern = re.compile("|".join(map(re.escape, replacements)))
    return lambda text: text and pattern.sub(lambda match: replacements[match[0]], text)


def extract_files(archive_path, root, relocate):
    def relocate_member(member, destination):
        name, target = relocate(member.name), relocate(member.linkname)
        if member.issym() and "/artifacts/manifests/" in name:
            name = f"{os.path.dirname(name)}/{hash_path(target)}"
        member = member.replace(name=name, linkname=target, deep=False)
        return tarfile.tar_filter(member, destination)

    with tarfile.open(archive_path) as archive:
        archive.extractall(root, filter=relocate_member)
    for path in root.rglob("*"):
        has_paths = path.suffix in (".json", ".jsonl") or path.name in (".git", "gitdir")
        # Eval data is content-addressed, so it is never rewritten.
        if has_paths and path.is_file() and not path.is_relative_to(root / "evals"):
            path.write_bytes(relocate(path.read_bytes().decode()).encode())


def relocate_databases(installation, relocate):
    store_path = installation.agent_directory / "orchestration/travis.sqlite3"
    with closing(sqlite3.connect(store_path)) as store, store:
        store.create_function("relocate", 1, relocate)
        for table, columns in UNSIGNED_PATH_COLUMNS.items():
            assignments = ", ".join(f"{column} = relocate({column})" for column in columns)
            store.execute(f"UPDATE {table} SET {assignments}")
        store.execute("UPDATE runs SET search_path = ?", [installation.environment["PATH"]])
        store.execute("UPDATE workers SET pid = ? WHERE pid IS NOT NULL", [UNUSED_PID])
    with closing(sqlite3.connect(installation.agent_directory / "facts.sqlite3")) as memory, memory:
        memory.create_function("relocate", 1, relocate)
        memory.execute("UPDATE facts SET owner = relocate(owner)")


def restore_repository(installation, bundle):
    repository = installation.root / bundle.stem
    for name in ("objects", "refs"):
        (repository / ".git" / name).mkdir(exist_ok=True)
    # Unlike `git fetch`, this works while the refs that linked worktrees check out are missing.
    heads = installation.run_git("bundle", "unbundle", bundle, cwd=repository)
    for commit, ref in map(str.split, heads.splitlines()):
        if ref.startswith("refs/"):
            (repository / ".git" / ref).parent.mkdir(parents=True, exist_ok=True)
            (repository / ".git" / ref).write_text(f"{commit}\n")


def restore_release(data_directory, installation):
    """Restore `data_directory` under `installation.root`, and return its relocated manifest."""
    manifest_text = (data_directory / "manifest.json").read_text()
    relocate = make_relocator(json.loads(manifest_text)["root"], str(installation.root))
    extract_files(data_directory / "files.tar.zst", installation.root, relocate)
    relocate_databases(installation, relocate)
    for bundle in data_directory.glob("*.bundle"):
        restore_repository(installation, bundle)
    return json.loads(relocate(manifest_text))
