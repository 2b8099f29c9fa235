"""Read the files of a commit through one long-lived `git cat-file --batch`."""

import os
import subprocess
import threading
import weakref
from contextlib import suppress

from travis.git import (
    NO_GIT_TRANSPORT_ENV,
    SAFE_GIT_OPTIONS,
    GitError,
    RepositoryLike,
    as_repository,
    build_git_environment,
    get_inherited_environment,
    run_git_bytes,
)


class BlobReader:
    """Thread-safe. Its process starts at the first read, and ends when the reader is collected."""

    def __init__(self, repository: RepositoryLike, commit: str) -> None:
        self._repository, self._commit = as_repository(repository), commit
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def read_file(self, path: str) -> bytes | None:
        """Return the content of `path`, or None if it is not a file or was never downloaded."""
        name = f"{self._commit}:{path}"
        if path.isprintable():  # the protocol has one name on each line
            with self._lock, suppress(OSError, EOFError):
                return self._request_blob(name)
        try:
            return run_git_bytes(
                self._repository, "cat-file", "blob", name, env=NO_GIT_TRANSPORT_ENV
            )
        except GitError, ValueError:
            return None

    def _request_blob(self, name: str) -> bytes | None:
        """Raise `EOFError` if git exits, as it does for a path outside the repository."""
        process = self._process or self._start_process()
        assert process.stdin and process.stdout
        self._process = None  # unless the exchange completes
        os.write(process.stdin.fileno(), os.fsencode(f"{name}\n"))
        if not (header := process.stdout.readline().split()):
            raise EOFError(name)
        content = None
        if header[-1].isdigit():  # else the line ends in `missing`
            size = int(header[-1])
            if len(data := process.stdout.read(size + 1)) <= size:
                raise EOFError(name)
            content = data[:size] if header[-2] == b"blob" else None
        self._process = process
        return content

    def _start_process(self) -> subprocess.Popen[bytes]:
        repository = self._repository
        variables = build_git_environment(repository) | NO_GIT_TRANSPORT_ENV
        process = subprocess.Popen(
            ["git", "-C", str(repository.cwd), *SAFE_GIT_OPTIONS, "cat-file", "--batch"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=get_inherited_environment(repository) | variables,
        )
        weakref.finalize(self, process.__exit__, None, None, None)  # closes its pipes, and waits
        return process
