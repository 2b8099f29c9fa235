"""Kill the processes that this process started if it dies without running its own clean-up."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from travis.supervisor.process_tags import add_owner_tag, generate_owner_tag, remove_owner_tags

_UNKNOWN_GROUP = "unknown"
# The last line that the script reads lists the process groups to kill. If it is empty, it exits.
_WATCHDOG_SCRIPT = f"""exec 3<&0; (
last={_UNKNOWN_GROUP}; while read -r line <&3; do last=$line; done
[ -n "$last" ] || exit; for group in $last; do kill -9 "-$group"; done; exec "$@"
) &"""


def start_watchdog(
    owner_tag: str, env: Mapping[str, str], scratch_directory: Path | None = None
) -> BinaryIO:
    """Start a watchdog, and return a pipe to it.

    When the pipe closes, as it does when this process dies, the watchdog reaps `owner_tag` and
    removes `scratch_directory`. Until then it is an idle shell. It is not a child of this process,
    so it survives a kill of the whole process tree. Reaping `owner_tag` ends it.
    """
    cleanup_argv = [sys.executable, "-P", "-m", "travis.supervisor.process_tags", owner_tag]
    read_descriptor, write_descriptor = os.pipe()
    pipe = os.fdopen(write_descriptor, "wb", buffering=0)
    with os.fdopen(read_descriptor, "rb") as stdin:
        subprocess.run(
            [
                "/bin/sh",
                "-c",
                _WATCHDOG_SCRIPT,
                "watchdog",
                *cleanup_argv,
                *map(str, filter(None, [scratch_directory])),
            ],
            cwd="/",
            env=add_owner_tag(env, owner_tag),
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=False,
        )
    return pipe


class SharedWatchdog:
    """One watchdog for many commands, which it finds by owner tag and by process group."""

    def __init__(self) -> None:
        self._tag_prefix = generate_owner_tag()
        self._process_groups: dict[object, str] = {}
        self._pipe: BinaryIO | None = None
        self._lock = threading.Lock()  # a Dask worker runs an episode in each of its threads

    @property
    def owner_tag(self) -> str:
        return f"{self._tag_prefix}_{os.getpid()}_"  # forks of one process must not reap each other

    @contextmanager
    def track_command(self) -> Iterator[Callable[[int], None]]:
        """Yield a callback for the group id of a command started in the block with `owner_tag`."""
        key = object()
        try:
            self._set_group(key, _UNKNOWN_GROUP)
            yield lambda group_id: self._set_group(key, str(group_id))
        finally:
            self._set_group(key, None)

    def _set_group(self, key: object, group_id: str | None) -> None:
        with self._lock:
            if group_id:
                self._process_groups[key] = group_id
            else:
                del self._process_groups[key]
            line = " ".join(self._process_groups.values()).encode() + b"\n"
            with suppress(BrokenPipeError):  # the watchdog was killed, so start another
                if self._pipe and self._pipe.write(line):
                    return
            self._pipe = start_watchdog(self.owner_tag, remove_owner_tags(os.environ))
            self._pipe.write(line)
