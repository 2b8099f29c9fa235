"""Find the programs that a shell command runs, including through scripts and task files.

The analysis is static: variables are not expanded, and every branch is assumed to run.
"""

import json
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from travis.json_depth import check_json_depth

# Maps a path relative to the project root to the file's content, or to None if it is missing.
FileReader = Callable[[str], bytes | None]

SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "source", "."})
PACKAGE_MANAGERS = frozenset({"npm", "yarn", "pnpm", "bun"})
TASK_FILES = {
    "make": ("Makefile", "makefile", "GNUmakefile"),
    "just": ("justfile", "Justfile", ".justfile"),
    "task": ("Taskfile.yml", "Taskfile.yaml"),
    "rake": ("Rakefile",),
    "tox": ("tox.ini", "tox.toml"),
    "nox": ("noxfile.py",),
}
_INTERPRETERS = re.compile(r"(python|pypy)[\d.]*|node|deno|tsx|ts-node|ruby|perl|php|lua|Rscript")
_WRAPPERS = re.compile(
    r"env|exec|time|timeout|nice|nohup|command|xvfb-run|npx|bunx|uvx|if|then|else|elif|do|while|!|\{"
)
_LAUNCHERS = re.compile(r"(uv|poetry|pipenv|pdm|hatch|pipx) run|(bundle|pnpm|npm|yarn) exec")
_PROGRAM_PREFIX_TOKEN = re.compile(r"\w+=.*|-.*|[\d.]+[smh]?", re.DOTALL)
_OPTIONS_WITH_VALUE = frozenset(
    {"--with", "--extra", "--group", "--python", "-u", "-W", "-X", "-I", "-r"}
)
_MAX_SCRIPT_BYTES = 2**18
_MAX_SCRIPTS = 200


class Invocation(NamedTuple):
    """One program that a command starts. `python -m pytest` is an invocation of `pytest`."""

    program: str
    args: tuple[str, ...]
    cwd: str
    script: str | None  # the project file that it executes
    is_output_consumed: bool  # whether its output is piped, redirected or substituted

    def resolve_path(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.cwd, path))

    def get_option_value(self, *names: str) -> str | None:
        """Return the value of the first option in `names`, as `-o value` or `-o=value`."""
        tokens: list[str] = []
        for arg in self.args:
            tokens += arg.split("=", 1) if arg.startswith("-") else [arg]
        return next((tokens[i + 1] for i, token in enumerate(tokens[:-1]) if token in names), None)

    def list_task_files(self) -> list[str]:
        """Return the paths of the files that configure this task runner, such as `Makefile`."""
        if self.program not in TASK_FILES:
            return []
        directory = self.get_option_value("-C", "--directory") or "."
        selected_file = self.get_option_value("-f", "--file", "--justfile")
        names = [selected_file] if selected_file else TASK_FILES[self.program]
        return [self.resolve_path(f"{directory}/{name}") for name in names]

    def get_package_json_path(self) -> str:
        return self.resolve_path(
            f"{self.get_option_value('--prefix', '--cwd', '--dir', '-C') or '.'}/package.json"
        )

    def list_package_scripts(self) -> list[str]:
        """Return the keys of `scripts` in package.json that this invocation may run."""
        if self.program not in PACKAGE_MANAGERS:
            return []
        names = ["test" if arg == "t" else arg for arg in self.args]
        return [hook_prefix + name for name in names for hook_prefix in ("pre", "", "post")]


def find_invocations(commands: Iterable[str], read_file: FileReader) -> list[Invocation]:
    """Return every invocation in `commands` and in the project scripts that they run."""
    invocations: list[Invocation] = []
    pending_scripts = [(command, ".") for command in commands]
    visited_scripts = set(pending_scripts)
    while pending_scripts and len(visited_scripts) < _MAX_SCRIPTS:
        for invocation in _parse_script(*pending_scripts.pop()):
            invocations.append(invocation)
            new_scripts = set(_iter_nested_scripts(invocation, read_file)) - visited_scripts
            visited_scripts |= new_scripts
            pending_scripts += sorted(new_scripts)
    return invocations


def _iter_nested_scripts(
    invocation: Invocation, read_file: FileReader
) -> Iterator[tuple[str, str]]:
    """Yield (script text, working directory) for each script that `invocation` runs."""
    if invocation.program in SHELLS and (
        inline_script := invocation.get_option_value("-c", "-ec", "-lc", "-euc", "-xc")
    ):
        yield inline_script, invocation.cwd
    elif invocation.script and is_shell_script(invocation, read_file):
        yield _read_script(read_file, invocation.script), invocation.cwd
    for path in invocation.list_task_files():
        command_lines = re.findall(r"(?m)^[ \t]+[@+-]*(.*)", _read_script(read_file, path))
        yield "\n".join(command_lines), posixpath.dirname(path) or "."
    if names := invocation.list_package_scripts():
        try:
            scripts = dict(
                json.loads(
                    check_json_depth(_read_script(read_file, invocation.get_package_json_path()))
                )["scripts"]
            )
        except ValueError, LookupError, TypeError:
            return
        cwd = posixpath.dirname(invocation.get_package_json_path()) or "."
        yield from ((str(scripts[name]), cwd) for name in names if name in scripts)


def is_shell_script(invocation: Invocation, read_file: FileReader) -> bool:
    if invocation.script is None:
        return False
    if invocation.program in SHELLS or invocation.script.endswith((".sh", ".bash")):
        return True
    return bool(re.match(rb"#!.*\b(ba|da|z|k)?sh\b", read_file(invocation.script) or b""))


def _read_script(read_file: FileReader, path: str) -> str:
    return (read_file(path) or b"")[:_MAX_SCRIPT_BYTES].decode("utf-8-sig", errors="replace")


def _parse_script(text: str, cwd: str) -> Iterator[Invocation]:
    for line in text.replace("\\\n", " ").splitlines():
        for substitution in re.findall(r"\$\(([^()]*)\)", line):
            yield from (
                invocation._replace(is_output_consumed=True)
                for invocation in _parse_script(substitution, cwd)
            )
        tokens: list[str] = []
        for token in [*_tokenize_line(re.sub(r"\$\([^()]*\)", "$_", line)), ";"]:
            if token.strip(";&|()"):
                tokens.append(token)
                continue
            invocation = _parse_invocation(
                tokens, cwd, is_output_consumed=token == "|" or ">" in tokens
            )
            tokens = []
            if invocation and invocation.program == "cd":
                # A target that contains a variable is nearly always the project root.
                target = invocation.args[0] if invocation.args else "$"
                cwd = "." if "$" in target else invocation.resolve_path(target)
            elif invocation:
                yield invocation


def _tokenize_line(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:  # a quoted string that continues on the next line
        return line.split()


def _parse_invocation(tokens: list[str], cwd: str, is_output_consumed: bool) -> Invocation | None:
    while tokens:
        if _LAUNCHERS.fullmatch(" ".join(tokens[:2])) or tokens[0] in _OPTIONS_WITH_VALUE:
            tokens = tokens[2:]
        elif _PROGRAM_PREFIX_TOKEN.fullmatch(tokens[0]) or _WRAPPERS.fullmatch(
            _get_program_name(tokens[0])
        ):
            tokens = tokens[1:]
        else:
            break
    if not tokens:
        return None
    invocation = Invocation(
        _get_program_name(tokens[0]), tuple(tokens[1:]), cwd, None, is_output_consumed
    )
    if invocation.program not in SHELLS and invocation.program != "coverage":
        if not _INTERPRETERS.fullmatch(invocation.program):
            return (
                invocation._replace(script=invocation.resolve_path(tokens[0]))
                if "/" in tokens[0]
                else invocation
            )
        if "--test" in tokens:
            return invocation
    return _resolve_interpreter_target(invocation)


def _resolve_interpreter_target(invocation: Invocation) -> Invocation:
    for index, arg in enumerate(invocation.args):
        remaining_args = invocation.args[index + 1 :]
        if arg == "-m" and remaining_args:
            module = invocation.resolve_path(remaining_args[0].replace(".", "/") + ".py")
            module_invocation = Invocation(
                remaining_args[0],
                remaining_args[1:],
                invocation.cwd,
                module,
                invocation.is_output_consumed,
            )
            return (
                _resolve_interpreter_target(module_invocation)
                if remaining_args[0] == "coverage"
                else module_invocation
            )
        if re.fullmatch(r"-[a-z]*c", arg) or (arg == "-e" and invocation.program not in SHELLS):
            break
        is_option_value = index > 0 and invocation.args[index - 1] in ("-W", "-X", "-I", "-r", "-o")
        if not arg.startswith("-") and arg != "run" and not is_option_value:
            return invocation._replace(script=invocation.resolve_path(arg))
    return invocation


def _get_program_name(token: str) -> str:
    return posixpath.basename(token)
