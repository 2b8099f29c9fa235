"""Find the installed toolchains that a sandboxed process must be able to read."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from travis.supervisor.sandbox.policy import SYSTEM_PATHS

UV_PYTHON_DIRECTORY = "$UV_PYTHON_INSTALL_DIR"  # a template for `path_templates`
# The variable that locates each tool's files, and its default relative to HOME.
_TOOL_HOME_VARIABLES = {
    "RUSTUP_HOME": ".rustup",
    "PYENV_ROOT": ".pyenv",
    "RBENV_ROOT": ".rbenv",
    "ASDF_DATA_DIR": ".asdf",
    "VOLTA_HOME": ".volta",
    "MISE_DATA_DIR": ".local/share/mise",
    "JAVA_HOME": None,
    "GOROOT": None,
    "DOTNET_ROOT": None,
}


def get_tool_home_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with which the user's tools find their files under another HOME."""
    home = env.get("HOME", "").rstrip("/")
    candidate_paths = {
        name: env.get(name) or (default and f"{home}/{default}")
        for name, default in _TOOL_HOME_VARIABLES.items()
    }
    variables = {
        name: path for name, path in candidate_paths.items() if path and os.path.isdir(path)
    }
    if os.path.isdir(f"{home}/.local/lib"):
        variables["PYTHONUSERBASE"] = f"{home}/.local"
    return variables


def find_toolchain_paths(env: Mapping[str, str], programs: Iterable[str] = ()) -> tuple[str, ...]:
    """Return the system paths and the installations of the programs on PATH and in `programs`.

    A home directory or a project does not count as an installation because it has a `bin`.
    """
    home = env.get("HOME", "/")
    directories = [
        os.path.normpath(entry) for entry in env.get("PATH", "").split(":") if entry.startswith("/")
    ]
    tool_homes = [
        path + "/lib" if name == "PYTHONUSERBASE" else path
        for name, path in get_tool_home_variables(env).items()
    ]
    paths = {*SYSTEM_PATHS, *tool_homes, *_find_installations(tuple(directories), home)}
    for program in programs:
        paths |= find_program_paths(program, env)
    return tuple(sorted(paths))


def find_program_paths(program: str, env: Mapping[str, str]) -> set[str]:
    """Return `program`, its symlink targets and interpreter, and the installations of those."""
    paths = [program, *_iter_symlink_targets(program), *_find_interpreter_paths(program)]
    bin_directories = tuple(path for path in map(os.path.dirname, paths) if path.endswith("/bin"))
    return {*paths, *_find_installations(bin_directories, env.get("HOME", "/"))}


@cache
def _find_installations(directories: tuple[str, ...], home: str) -> frozenset[str]:
    paths = set()
    for directory in directories:
        with suppress(OSError), os.scandir(directory) as entries:
            paths |= {directory, _get_install_prefix(directory, home)} - {"/", "/tmp", home}
            links = [entry.path for entry in entries if entry.is_symlink()]
            paths |= {
                _find_installation_root(target, home)
                for link in links
                for target in _iter_symlink_targets(link)
            }
    for prefix in list(paths):
        with suppress(OSError, UnicodeDecodeError):
            # A virtual environment made with copies has no link to its interpreter.
            interpreter_directories = re.findall(
                r"(?m)^home = (/.*)", Path(prefix, "pyvenv.cfg").read_text()
            )
            paths |= {
                _get_install_prefix(interpreter_directory, home)
                for interpreter_directory in interpreter_directories
            }
    return frozenset({*paths, *map(os.path.realpath, paths)})


_resolve_directory = cache(os.path.realpath)


def _iter_symlink_targets(path: str) -> Iterator[str]:
    """Yield each target outside the system paths in the chain of symlinks from `path`."""
    for _ in range(10):
        try:
            target = os.readlink(path)
        except OSError:
            return
        path = os.path.normpath(os.path.join(_resolve_directory(os.path.dirname(path)), target))
        if not path.startswith(("/usr/", "/bin/", "/sbin/", "/lib/", "/etc/", "/dev/")):
            yield path


def _find_interpreter_paths(program: str) -> list[str]:
    with suppress(OSError), open(program, "rb") as file:
        if shebang_match := re.match(rb"#!\s*(/\S+)", file.readline(1024)):
            return [
                os.fsdecode(shebang_match[1]),
                *_iter_symlink_targets(os.fsdecode(shebang_match[1])),
            ]
    return []


def _find_installation_root(program: str, home: str) -> str:
    if "/node_modules/" in program:
        return program.partition("/node_modules/")[0] + "/node_modules"
    directory = os.path.dirname(program)
    prefix = _get_install_prefix(directory, home)
    return program if _contains_user_data(prefix, home) else prefix


def _get_install_prefix(directory: str, home: str) -> str:
    """Return the installation prefix of the program `directory`."""
    parent, name = os.path.split(directory)
    is_bin_directory = name in ("bin", "sbin", ".bin", "shims", "condabin")
    return parent if is_bin_directory and not _contains_user_data(parent, home) else directory


def _contains_user_data(directory: str, home: str) -> bool:
    """Return whether `directory` may hold the user's work or keys as well as an installation."""
    if Path(home).is_relative_to(directory) or directory in ("/tmp", "/var", "/opt"):
        return True
    if os.path.relpath(directory, home) in (".local", ".cargo", ".config", "go"):
        return True
    marker_names = {
        m for m in (".git", "shims", "Cellar", "libexec") if os.path.exists(f"{directory}/{m}")
    }
    return marker_names == {".git"}
