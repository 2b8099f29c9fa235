"""Test a regular installation, with no editable link to the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import psutil

from support import REPOSITORY_ROOT, make_repo

PIP_ARGS = ["-P", "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE_FLAGS = ["--no-deps", "--no-index", "--no-build-isolation"]


def install_package(target, env_directory):
    """Install `target` in a new environment, and return its site-packages directory."""
    # Expose the dependencies, but not the .pth file that makes the checkout importable.
    venv.create(env_directory, symlinks=True)
    (site_packages,) = env_directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    argv = [env_directory / "bin/python", *PIP_ARGS, "install", *OFFLINE_FLAGS]
    subprocess.run([*argv, "--ignore-installed", "--no-compile", target], check=True)
    return site_packages


def read_package_files(site_packages):
    paths = (path for path in (site_packages / "travis").rglob("*") if path.is_file())
    return {path.relative_to(site_packages): path.read_bytes() for path in paths}


def test_wheel_and_git_url_install_the_same_files_whose_demo_passes(tmp_path, home):
    source_directory = tmp_path / "source"
    ignore_filter = shutil.ignore_patterns(".*", "__pycache__", "tests")
    make_repo(
        shutil.copytree(REPOSITORY_ROOT, source_directory, symlinks=True, ignore=ignore_filter), {}
    )
    wheel_args = ["wheel", *OFFLINE_FLAGS, "--wheel-dir", tmp_path, source_directory]
    subprocess.run([sys.executable, *PIP_ARGS, *wheel_args], check=True)
    site_packages = install_package(*tmp_path.glob("*.whl"), tmp_path / "env")
    git_site_packages = install_package(f"git+file://{source_directory}", tmp_path / "git-env")
    assert read_package_files(git_site_packages) == read_package_files(site_packages)
    shutil.rmtree(source_directory)
    (tmp_path / "tmp").mkdir()

    env = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    demo_process = subprocess.run(
        [tmp_path / "env/bin/travis234", "demo", "--json"],
        env=env,
        cwd=home,
        capture_output=True,
        text=True,
    )
    assert demo_process.returncode == 0, demo_process.stderr
    tasks = json.loads(demo_process.stdout)["run"]["tasks"]
    assert [(task["verdict"], task["promptCount"], task["landed"]) for task in tasks] == [
        ("verified", 2, True),
        ("verified", 1, True),
        ("verified", 1, True),
    ]
    assert all(task["proof"] for task in tasks)
    assert "scripted" in demo_process.stderr
    assert [*(tmp_path / "tmp").iterdir(), *home.glob(".travis234")] == []
    other_processes = (p for p in psutil.process_iter(["environ"]) if p.pid != os.getpid())
    assert not [p for p in other_processes if (p.info["environ"] or {}).get("HOME") == str(home)]

    minimal_env = {"PATH": "/nowhere", "HOME": str(home)}
    script_argv = [sys._base_executable, site_packages / "travis/ui/orchestrate.py", "guide"]
    assert json.loads(subprocess.check_output(script_argv, env=minimal_env))["ok"]
