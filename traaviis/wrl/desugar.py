"""Expand WRL shorthand: named rotors, short clock syntax, fan-out and replication."""

import math
import re
from collections.abc import Iterator

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.wrl.literals import parse_integer, split_list

_MAX_LINES = 65536
_MAX_GROUP_MEMBERS = 1024
_MAX_CHARACTERS = 16 * 2**20
_ROTORS = {
    "identity": "{u}.0.0.0",
    "reverse_x": "0.{u}.0.0",
    "reverse_y": "0.0.{u}.0",
    "reverse_z": "0.0.0.{u}",
    "quarter_turn_z": "{q}.0.0.{q}",
}
_EDGE_SOURCE_PATTERN = r"\s*\[([^\]]+)\]\s*--(\w+)-->\s*"


def desugar_source(source: str) -> list[tuple[int, str]]:
    """Return (source line number, expanded line) pairs, without comments or outer whitespace."""
    lines: list[tuple[int, str]] = []
    character_count = 0
    for line_number, source_line in enumerate(source.splitlines(), 1):
        try:
            line = source_line.partition(";")[0]
            if invalid_character := re.search(r"[^\t -~]", line):
                description = (
                    "a byte order mark"
                    if invalid_character[0] == "\ufeff"
                    else ascii(invalid_character[0])
                )
                raise Refusal(
                    RefusalCode.WRL_UNSUPPORTED_FEATURE,
                    f"{description} is not allowed outside a comment",
                )
            line = _expand_clock_shorthand(_expand_named_rotor(line))
            for expanded_line in (
                _expand_fan_out(line) if "-->" in line else _expand_replicated_declaration(line)
            ):
                lines.append((line_number, expanded_line.strip()))
                character_count += len(expanded_line)
                if len(lines) > _MAX_LINES or character_count > _MAX_CHARACTERS:
                    raise Refusal(
                        RefusalCode.WRL_NUMERIC_RANGE,
                        f"the world expands past {_MAX_LINES} lines or 16 MiB",
                    )
        except Refusal as error:
            raise Refusal(error.code, f"line {line_number}: {error}") from None
    return lines


def _expand_named_rotor(line: str) -> str:
    rotor_match = re.search(r"rotor=([A-Za-z_]\w*)", line)
    if not rotor_match:
        return line
    width_match = re.search(r"\bn=(\d+)", line)
    if not width_match or rotor_match[1] not in _ROTORS:
        raise Refusal(
            RefusalCode.WRL_UNSUPPORTED_FEATURE,
            f"a named rotor needs n=DIGITS, and one of {', '.join(_ROTORS)}",
        )
    if (n := parse_integer(width_match[1], "n")) > 1024:
        raise Refusal(RefusalCode.WRL_NUMERIC_RANGE, "a named rotor needs n of at most 1024")
    lanes = _ROTORS[rotor_match[1]].format(u=2**n, q=(math.isqrt(2 ** (2 * n + 1)) + 1) // 2)
    return line[: rotor_match.start(1)] + lanes + line[rotor_match.end(1) :]


def _expand_clock_shorthand(line: str) -> str:
    pulser_match = re.match(r"\s*\[pulser:[^(]*\(([^)]*)\)", line)
    if not pulser_match or re.search("mode=|period=|epoch=", pulser_match[1]):
        return line
    tokens = pulser_match[1].replace(",", " ").split()

    def parse_value_after(keyword: str) -> int:
        return parse_integer(
            [*tokens, ""][tokens.index(keyword) + 1], f"the value after {keyword!r}"
        )

    if tokens[:1] == ["every"]:
        clock = f"mode=periodic, period={parse_value_after('every')}"
        clock += f", phase={parse_value_after('phase') if 'phase' in tokens else 0}"
    elif tokens[:2] == ["once", "at"]:
        clock = f"mode=once, epoch={parse_value_after('at')}"
    else:
        return line
    return line[: pulser_match.start(1)] + clock + line[pulser_match.end(1) :]


def _expand_fan_out(line: str) -> Iterator[str]:
    fan_out_match = re.fullmatch(_EDGE_SOURCE_PATTERN + r"\{([^}]*)\}\s*", line)
    if not fan_out_match:
        yield from _expand_replicated_edge(line)
        return
    targets = split_list(fan_out_match[3])
    if len(targets) > _MAX_GROUP_MEMBERS:
        raise Refusal(
            RefusalCode.WRL_NUMERIC_RANGE, f"a fan-out has at most {_MAX_GROUP_MEMBERS} targets"
        )
    if not targets or not all(t.startswith("[") and t.endswith("]") for t in targets):
        raise Refusal(RefusalCode.WRL_UNSUPPORTED_FEATURE, "a fan-out is a list of [targets]")
    for target in targets:
        yield from _expand_replicated_edge(
            f"[{fan_out_match[1].strip()}] --{fan_out_match[2]}--> [{target[1:-1].strip()}]"
        )


def _expand_replicated_edge(line: str) -> Iterator[str]:
    edge_match = re.fullmatch(_EDGE_SOURCE_PATTERN + r"\[([^\]]+)\]\s*", line)
    endpoints = [edge_match[1].strip(), edge_match[3].strip()] if edge_match else []
    groups = [re.fullmatch(r"((?:\w+:)?\w+)\*(\d+)", endpoint) for endpoint in endpoints]
    counts = {_parse_group_size(group[2]) for group in groups if group}
    if not edge_match or not counts:
        yield line
        return
    if len(counts) > 1:
        raise Refusal(
            RefusalCode.WRL_NUMERIC_RANGE, "both ends of a replicated edge need the same count"
        )
    for index in range(counts.pop()):
        source, target = (
            f"{g[1]}{index}" if g else endpoint
            for g, endpoint in zip(groups, endpoints, strict=True)
        )
        yield f"[{source}] --{edge_match[2]}--> [{target}]"


def _expand_replicated_declaration(line: str) -> Iterator[str]:
    if group := re.match(r"\s*\[(\w+:\w+)\*(\d+)\]", line):
        yield from (
            f"[{group[1]}{i}]{line[group.end() :]}" for i in range(_parse_group_size(group[2]))
        )
    else:
        yield line


def _parse_group_size(digits: str) -> int:
    if len(digits) > 9 or not 1 <= int(digits) <= _MAX_GROUP_MEMBERS:
        raise Refusal(
            RefusalCode.WRL_NUMERIC_RANGE, f"a group has 1 to {_MAX_GROUP_MEMBERS} members"
        )
    return int(digits)
