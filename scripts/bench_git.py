"""Time handoffs with many files, over the git commands that the same work needs.

    .venv/bin/python scripts/bench_git.py [PART ...]

The model responds immediately. Each handoff has one check, and is timed until its command exits.
"""

import argparse
import subprocess
import tarfile
import time
from io import BytesIO
from pathlib import Path
from statistics import median

from bench_workers import (
    BIN_DIRECTORY,
    WORKER_SCRIPT,
    Metrics,
    create_isolated_repository,
    run_selected_parts,
    run_timed,
)

from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

GIT = "git -c user.name=bench -c user.email=bench@localhost -c gc.auto=0"
FILES_PER_DIRECTORY = 50


def write_archive(path: Path, file_count: int) -> None:
    """Write an archive of `file_count` different source files, of about 1 KB each."""
    with tarfile.open(path, "w") as archive:
        for index in range(file_count):
            content = "".join(f"value_{line} = {index * line + index}\n" for line in range(60))
            member = tarfile.TarInfo(f"package_{index // FILES_PER_DIRECTORY}/module_{index}.py")
            member.size = len(content)
            archive.addfile(member, BytesIO(content.encode()))


def time_shell(command: str, directory: Path) -> float:
    start_time = time.perf_counter()
    subprocess.run(["sh", "-ec", command], cwd=directory, check=True)
    return (time.perf_counter() - start_time) * 1000


def time_handoff(repo: Path) -> float:
    return run_timed(
        [BIN_DIRECTORY / "travis234", "handoff", "x", "--check", "test -f made", "--json"], repo
    )[1]


def summarize_samples(samples: list[tuple[float, float]]) -> Metrics:
    handoff_ms, git_ms = map(median, zip(*samples, strict=True))
    return {"ms": handoff_ms, "git_ms": git_ms, "ratio": handoff_ms / git_ms}


def measure_added_files(args: argparse.Namespace) -> Metrics:
    """Time a worker that adds 4,000 files, and git's own worktree, add, commit and checkout."""
    add_files = 'tar -xf "$HOME/files.tar"; touch made'
    report_call = MockToolCall("report", summary="Done.")  # the second confirms the many files
    script = reply_in_order([MockToolCall("bash", command=add_files), report_call], report_call)
    samples = []
    for _ in range(args.samples):
        with create_isolated_repository(script) as repo:
            write_archive(repo.parent / "files.tar", 4000)
            handoff_ms = time_handoff(repo)
            # In another repository, which does not have the objects yet.
            time_shell("git clone -q --no-local --single-branch repo other", repo.parent)
            git_command = f"""git worktree add -q ../work; cd ../work; {add_files}; git add -A
                {GIT} commit -qm Add; git worktree add -q --detach ../check"""
            samples.append((handoff_ms, time_shell(git_command, repo.parent / "other")))
    return summarize_samples(samples)


def measure_large_repository(args: argparse.Namespace) -> Metrics:
    """Time a handoff after the first in a 20,000-file repository, and one `git worktree add`."""
    with create_isolated_repository(WORKER_SCRIPT) as repo:
        write_archive(repo.parent / "files.tar", 20_000)
        time_shell(
            f"tar -xf ../files.tar; git -c core.bigFileThreshold=1 add -A; {GIT} commit -qm Add",
            repo,
        )
        time_handoff(repo)
        samples = [
            (time_handoff(repo), time_shell(f"git worktree add -q ../copy-{index}", repo))
            for index in range(args.samples)
        ]
    return summarize_samples(samples)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--samples", type=int, default=3, metavar="N")
    run_selected_parts(parser, {"added": measure_added_files, "large": measure_large_repository})


if __name__ == "__main__":
    main()
