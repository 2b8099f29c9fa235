"""Compare the cost of a checkpoint with that of `git status` in a generated repository."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from travis.actors.checkpoints.settings import CheckpointSettings
from travis.actors.checkpoints.store import CheckpointStore
from travis.git import NO_GIT_CONFIG_ENV
from travis.paths import AGENT_DIR_VARIABLE

FILES_PER_DIRECTORY = 20
CHANGED_FILE_COUNT = 3
MAX_RATIO = 2


def run_user_git(root: Path, *args: str) -> None:
    options = ["-c", "user.name=bench", "-c", "user.email=bench@localhost", "-c", "gc.auto=0"]
    subprocess.run(["git", "-C", root, *options, *args], check=True, capture_output=True)


def create_repository(root: Path, file_count: int) -> list[Path]:
    """Commit `file_count` files of about 1 KiB in `root`, and return their paths."""
    paths = []
    for index in range(file_count):
        directory_index = index // FILES_PER_DIRECTORY
        path = root / f"package{directory_index // 32}" / f"module{directory_index}" / f"{index}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"value_{index} = {index}\n" * 50)
        paths.append(path)
    (root / ".gitignore").write_text("*.pyc\n*.log\nbuild/\n")
    (root / "debug.log").touch()
    time.sleep(1)  # git rereads a file that was modified in the same second as the index
    run_user_git(root, "init")
    run_user_git(root, "add", "--all")
    run_user_git(root, "commit", "--message", "start")
    run_user_git(root, "repack", "-a", "-d", "--window=0")  # as in a clone
    return paths


def measure_call[T](function: Callable[..., T], *args: object) -> tuple[float, T]:
    """Return (the duration of `function(*args)` in milliseconds, its result)."""
    start_time = time.perf_counter()
    result = function(*args)
    return (time.perf_counter() - start_time) * 1000, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=20_000, help="files in the repository")
    parser.add_argument("--repeat", type=int, default=15, help="samples of each measurement")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update({AGENT_DIR_VARIABLE: f"{directory}/agent", **NO_GIT_CONFIG_ENV})
        root = Path(directory, "repository").resolve()
        paths = create_repository(root, args.files)
        store = CheckpointStore(root, CheckpointSettings())
        first_duration, turn = measure_call(store.begin_turn)
        store.finish_turn(turn)
        status_durations, before_durations, after_durations = [], [], []
        for sample_index in range(args.repeat):
            duration, turn = measure_call(store.begin_turn)
            before_durations.append(duration)
            turn.activity_log.record_start()
            for path in paths[:: max(len(paths) // CHANGED_FILE_COUNT, 1)][:CHANGED_FILE_COUNT]:
                path.write_text(f"sample = {sample_index}\n")
            turn.activity_log.record_stop()
            status_durations.append(measure_call(run_user_git, root, "status")[0])
            after_durations.append(measure_call(store.finish_turn, turn)[0])
            time.sleep(1)
    status_duration = statistics.median(status_durations)
    print(f"{args.files:,} files, median of {args.repeat}; the target ratio is {MAX_RATIO}")
    for label, duration in (
        ("git status", status_duration),
        ("checkpoint before a turn", statistics.median(before_durations)),
        (
            f"after a turn that changed {CHANGED_FILE_COUNT} files",
            statistics.median(after_durations),
        ),
        ("first checkpoint of a workspace", first_duration),
    ):
        print(f"{label:<36}{duration:8.1f} ms{duration / status_duration:7.2f}x")


if __name__ == "__main__":
    main()
