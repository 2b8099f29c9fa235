"""Parse desugared WRL lines into objects, edges and routes."""

import re
from typing import NamedTuple

from travis.text import truncate_to_line
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.wrl.literals import parse_integer, split_list

PROFILE = "forge.world.core.v1"
PORTS_BY_ROLE: dict[str, dict[str, list[str]]] = {
    "pulser": {"out": ["sig_out"]},
    "relay": {"in": ["sig_in"], "out": ["sig_out"]},
    "door": {"in": ["sig_in"]},
    "spinner": {"in": ["sig_in"], "out": ["socket"]},
    "orb": {"in": ["pose"]},
    "mailbox": {},
}
_EDGE_KINDS = {"sig": "SignalWire", "socket": "SocketControl"}
_ENDPOINT_PATTERN = r"\[(?:\w+:)?(\w+)\]"
_OBJECT_PATTERN = r"\[(\w+):(\w+)\]\s*+(?:\(([^)]*)\))?\s*+(?:\{([^}]*)\})?"
_EDGE_PATTERN = rf"{_ENDPOINT_PATTERN}\s*--(\w+)-->\s*{_ENDPOINT_PATTERN}"
_ROUTE_PATTERN = rf"{_ENDPOINT_PATTERN}\s*~~(\w+)~~>\s*{_ENDPOINT_PATTERN}\s*\(([^)]*)\)"


class WorldObject(NamedTuple):
    name: str
    role: str
    config: Document


class Edge(NamedTuple):
    kind: str
    src: str
    dst: str


class Route(NamedTuple):
    source_id: str
    route_tag: str
    mailbox_id: str
    body: list[int]


class World(NamedTuple):
    profiles: list[str]
    objects: list[WorldObject]
    edges: list[Edge]
    routes: list[Route]


def parse_world(lines: list[tuple[int, str]]) -> World:
    for line_number, line in lines:
        if re.match(r"\[epoch:|periods\b", line):
            raise Refusal(
                RefusalCode.WRL_WORLD_SOURCE_HAS_SCENARIO,
                f"line {line_number}: a world has no run inputs",
            )
    world = World([PROFILE], [], [], [])
    for line_number, line in lines:
        try:
            if line.startswith("profile "):
                world.profiles.append(line.split()[1])
            elif "~~" in line:
                world.routes.append(_parse_route(*_match_line(_ROUTE_PATTERN, line)))
            elif "-->" in line:
                world.edges.append(_parse_edge(*_match_line(_EDGE_PATTERN, line)))
            elif line:
                world.objects.append(_parse_object(*_match_line(_OBJECT_PATTERN, line)))
        except Refusal as error:
            raise Refusal(error.code, f"line {line_number}: {error}") from None
    return world


def _match_line(pattern: str, line: str) -> tuple[str, ...]:
    if not (line_match := re.fullmatch(pattern, line)):
        raise Refusal(
            RefusalCode.WRL_UNSUPPORTED_FEATURE,
            f"{truncate_to_line(line, 60)!r} is no object, edge or route",
        )
    return line_match.groups()


def _parse_config(text: str | None) -> tuple[dict[str, str], list[str]]:
    parts = [item.partition("=") for item in split_list(text or "")]
    values = {key.strip(): value.strip() for key, separator, value in parts if separator}
    return values, [key for key, separator, _ in parts if not separator]


def _parse_lanes(text: str, name: str, code: str) -> list[int]:
    if text.count(".") != 3:
        raise Refusal(RefusalCode.WRL_NUMERIC_RANGE, f"{name} needs four integers, joined by dots")
    return [parse_integer(lane, f"each lane of {name}", code) for lane in text.split(".")]


def _parse_edge(source: str, tag: str, target: str) -> Edge:
    if tag not in _EDGE_KINDS:
        raise Refusal(
            RefusalCode.WRL_UNSUPPORTED_FEATURE,
            f"an edge is --sig--> or --socket-->, not --{tag}-->",
        )
    return Edge(_EDGE_KINDS[tag], source, target)


def _parse_route(source: str, tag: str, mailbox: str, config: str) -> Route:
    values, flags = _parse_config(config)
    if flags or list(values) != ["body"]:
        raise Refusal(
            RefusalCode.WRL_UNSUPPORTED_FEATURE, "a route takes body=A.B.C.D and nothing else"
        )
    return Route(
        source, tag, mailbox, _parse_lanes(values["body"], "body", RefusalCode.WRL_NUMERIC_RANGE)
    )


def _parse_object(role: str, name: str, config_text: str | None, ports: str | None) -> WorldObject:
    if role not in PORTS_BY_ROLE:
        raise Refusal(
            RefusalCode.WRL_UNSUPPORTED_FEATURE,
            f"{role!r} is not one of {', '.join(PORTS_BY_ROLE)}",
        )
    required_ports = {port for side in PORTS_BY_ROLE[role].values() for port in side}
    if role == "mailbox" if ports is None else set(split_list(ports)) != required_ports:
        raise Refusal(
            RefusalCode.WRL_PORT_SIGNATURE,
            f"the ports of a {role} are {{{', '.join(sorted(required_ports))}}}",
        )
    values, flags = _parse_config(config_text)
    size_keys = {"spinner": ("w", "n"), "mailbox": ("w", "cap")}.get(role, ())
    config: Document = {
        key: parse_integer(values[key], key) if key in values else None for key in size_keys
    }
    if role == "spinner":
        rotor = values.get("rotor")
        config["rotor"] = (
            None if rotor is None else _parse_lanes(rotor, "rotor", RefusalCode.WRL_BAD_VALUE)
        )
        config["configurable"] = "configurable" in flags or values.get("configurable") == "true"
    elif role == "pulser":
        mode = values.get("mode", "periodic")
        keys = {"periodic": ("period", "phase"), "once": ("epoch",)}.get(mode)
        if keys is None:
            raise Refusal(
                RefusalCode.WRL_UNSUPPORTED_FEATURE,
                f"a pulser's mode is periodic or once, not {mode!r}",
            )
        config["clock"] = [mode, *(parse_integer(values.get(key), key) for key in keys)]
    return WorldObject(name, role, config)
