"""What the wrappers of `go` and `cargo` share. They run in Travis's own interpreter."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn


class Recorder:
    """Writes the events of one run, and holds its selection."""

    def __init__(self, runner: str) -> None:
        config = json.loads(Path(__file__).with_name("config.json").read_bytes())
        self.root = Path(config["root"])
        self.selection: dict[str, list[str] | None] | None = config["selection"]
        self._runner = runner
        self._path = Path(config["events"], f"{os.urandom(8).hex()}.jsonl")

    def write_event(self, event_type: str, **fields: object) -> None:
        event = {"type": event_type, "runner": self._runner, **fields}
        with self._path.open("a", encoding="utf-8", errors="replace") as file:
            print(json.dumps(event, ensure_ascii=False, default=str), file=file)


def get_command() -> tuple[str, list[str]]:
    """Return the wrapped executable and its arguments, and disable the wrappers for descendants."""
    os.environ["TRAVIS234_INSIDE_TEST_RUN"] = str(os.getpid())
    return sys.argv[1], sys.argv[2:]


def execute_unchanged(executable: str, args: Sequence[str]) -> NoReturn:
    del os.environ["TRAVIS234_INSIDE_TEST_RUN"]
    os.execvp(executable, [executable, *args])


def stream_lines(
    argv: Sequence[str], handle_line: Callable[[str], str], merges_stderr: bool
) -> int:
    """Run `argv`, print the result of `handle_line` for each line, and return the exit code."""
    stderr = subprocess.STDOUT if merges_stderr else None
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=stderr) as process:
        assert process.stdout
        for line in process.stdout:
            sys.stdout.buffer.write(handle_line(line.decode(errors="replace")).encode())
            sys.stdout.buffer.flush()
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def read_source(path: Path) -> str:
    """Return the text of `path`, or an empty string if it is not a file."""
    return path.read_text("utf-8", errors="replace") if path.is_file() else ""
