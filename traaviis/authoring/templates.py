"""The templates of `trvs init`. Stored format: their text is hashed into package ids."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from travis.traaviis.authoring.scaffolds import build_repository_scaffold, build_world_scaffold
from travis.traaviis.substrates import ExactRepository, World


class Template(NamedTuple):
    profile: str
    description: str
    files: dict[str, bytes]


_SPINNER_WRL = """\
profile forge.world.core.v1

; Every second epoch, a pulse turns the orb by a quarter.
[pulser:p0](every 2)
[relay:r0]
[spinner:sp](w=16, n=8, rotor=quarter_turn_z, configurable)
[orb:ob]
[p0] --sig--> [r0]
[r0] --sig--> [sp]
[sp] --socket--> [ob]
"""
_DOOR_WRL = """
; One pulse, in the first epoch, opens the door.
[pulser:p1](once at 1)
[door:d0]
[p1] --sig--> [d0]
"""
_QUARTER_TURNS_FILES = {
    "subject/world/frozen.wrl": _SPINNER_WRL,
    "subject/spec/residency.md": "# Turns\n\nThe orb makes a quarter turn on every second epoch.\n"
    "The world in world/ is sealed: the code must agree with it.\n",
    "subject/src/mod.py": 'def quarter_turns(epochs):\n    """How far the orb has turned."""\n'
    "    return epochs\n",
    "subject/tests/test_mod.py": """\
import unittest

from src.mod import quarter_turns


class Turns(unittest.TestCase):
    def test_it_starts_still(self):
        self.assertEqual(quarter_turns(0), 0)

    def test_it_turns_on_every_second_epoch(self):
        self.assertEqual([quarter_turns(n) for n in (2, 4, 10)], [1, 2, 5])
""",
}
_CLAMP_FILES = {
    "subject/spec/contract.md": "# Contract\n\n"
    "clamp(value, low, high) gives the number from low to high that is nearest to value.\n",
    "subject/src/mod.py": "def clamp(value, low, high):\n    return max(value, low)\n",
    "subject/tests/test_mod.py": """\
import unittest

from src.mod import clamp


class Clamp(unittest.TestCase):
    def test_a_low_value_rises(self):
        self.assertEqual(clamp(-3, 0, 10), 0)

    def test_a_high_value_falls(self):
        self.assertEqual(clamp(12, 0, 10), 10)
""",
    "hidden/tests/test_more.py": """\
import unittest

from src.mod import clamp


class Ranges(unittest.TestCase):
    def test_any_range_is_kept(self):
        self.assertEqual([clamp(n, -2, -1) for n in (-5, -1.5, 7)], [-2, -1.5, -1])
""",
}
_UNITTEST_PLAN = {
    "command": "python3 -m unittest discover -s tests",
    "timeout_seconds": 60,
    # unittest writes no JUnit report, so this text shows that it finished.
    "must_print": ["\nOK\n"],
}


def _build_world_template(name: str, description: str) -> Template:
    return Template(
        World.profile,
        description,
        build_world_scaffold(name, description, _SPINNER_WRL + _DOOR_WRL),
    )


def _build_repository_template(
    name: str, description: str, sources: Mapping[str, str], **task: Any
) -> Template:
    include = [path.removeprefix("subject/") for path in sources if path.startswith("subject/")]
    files = build_repository_scaffold(name, description, include=include, **task)
    files |= {path: text.encode() for path, text in sources.items()}
    return Template(ExactRepository.profile, description, files)


TEMPLATES = {
    "golden-spinner": _build_world_template("golden-spinner", "A small WRL world, with no tasks."),
    "evidence-residency": _build_repository_template(
        "evidence-residency",
        "Fix a function, cite the rule that it broke, and leave a pinned world as it is.",
        _QUARTER_TURNS_FILES,
        objective="quarter_turns in src/mod.py disagrees with spec/residency.md. Fix the function,"
        " cite the rule, and do not change the meaning of world/frozen.wrl.",
        tests=_UNITTEST_PLAN,
        weights={"tests": 0.5, "citations": 0.25, "finding_completeness": 0.125, "identity": 0.125},
        identity_policy={"must_remain": {"world": {"path": "world/frozen.wrl"}}},
    ),
    "residency-repair": _build_repository_template(
        "residency-repair",
        "Make a failing test pass, and a hidden one too, without breaking another.",
        _CLAMP_FILES,
        objective="clamp in src/mod.py breaks the promise in spec/contract.md. Fix it.",
        tests={**_UNITTEST_PLAN, "hidden": "hidden"},
        weights={"tests": 1},
    ),
}
