"""Validate a parsed world. The order of the checks determines which error code is raised."""

from collections import Counter

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.wrl.parser import PORTS_BY_ROLE, PROFILE, Edge, Route, World, WorldObject

_PORTS_BY_EDGE_KIND = {"SignalWire": ("sig_out", "sig_in"), "SocketControl": ("socket", "pose")}


def validate_world(world: World) -> None:
    if world.profiles[-1] != PROFILE:
        raise Refusal(RefusalCode.WRL_UNSUPPORTED_FEATURE, f"the only profile is {PROFILE}")
    objects: dict[str, WorldObject] = {}
    for item in world.objects:
        if item.name in objects:
            raise Refusal(RefusalCode.WRL_DUPLICATE_ID, f"{item.name} is declared twice")
        _check_object(item)
        objects[item.name] = item
    for edge in world.edges:
        _check_edge(edge, objects)
    for target, edge_count in Counter(edge.dst for edge in world.edges).items():
        if edge_count > 1:
            raise Refusal(
                RefusalCode.WRL_CONTROLLER_CONFLICT, f"{edge_count} edges lead to {target}"
            )
    epochs = [
        _validate_route(
            route, objects, is_duplicate=index > 0 and route[:3] == world.routes[index - 1][:3]
        )
        for index, route in enumerate(world.routes)
    ]
    if len(epochs) > 6:
        raise Refusal(RefusalCode.WRL_ROUTE_BUDGET, "a world has at most 6 routes")
    if max(Counter(epochs).values(), default=0) > 4:
        raise Refusal(
            RefusalCode.WRL_ROUTE_BATCH_OVERFLOW, "at most 4 routes may fire in one epoch"
        )


def _is_within_bit_width(lanes: list[int], width: int) -> bool:
    return all(lane >= 0 and lane.bit_length() <= width for lane in lanes)


def _check_object(item: WorldObject) -> None:
    name, role, config = item
    if "__" in name:
        raise Refusal(RefusalCode.WRL_UNSUPPORTED_FEATURE, f"{name}: a name cannot contain __")
    if missing_keys := [key for key, value in config.items() if value is None]:
        raise Refusal(
            RefusalCode.WRL_UNSUPPORTED_FEATURE, f"{name} needs {', '.join(missing_keys)}"
        )
    if role == "pulser":
        mode, *times = config["clock"]
        if not (times[0] >= 0 if mode == "once" else 0 <= times[1] < times[0]):
            raise Refusal(
                RefusalCode.WRL_CLOCK_RANGE, f"{name} needs 0 <= phase < period, or epoch >= 0"
            )
    elif role == "spinner":
        width = config["w"]
        if (
            width < 1
            or not 0 <= config["n"] <= width
            or not _is_within_bit_width(config["rotor"], width)
        ):
            raise Refusal(
                RefusalCode.WRL_NUMERIC_RANGE,
                f"{name} needs 0 <= n <= w, and lanes that fit w >= 1 bits",
            )
    elif role == "mailbox" and not (1 <= config["w"] <= 32 and config["cap"] >= 1):
        raise Refusal(RefusalCode.WRL_NUMERIC_RANGE, f"{name} needs 1 <= w <= 32 and cap >= 1")


def _get_declared_object(name: str, objects: dict[str, WorldObject]) -> WorldObject:
    if name not in objects:
        raise Refusal(RefusalCode.WRL_UNKNOWN_ENDPOINT, f"{name} is not declared")
    return objects[name]


def _check_edge(edge: Edge, objects: dict[str, WorldObject]) -> None:
    source, target = (
        PORTS_BY_ROLE[_get_declared_object(name, objects).role] for name in (edge.src, edge.dst)
    )
    output_port, input_port = _PORTS_BY_EDGE_KIND[edge.kind]
    if output_port not in source.get("out", ()) or input_port not in target.get("in", ()):
        raise Refusal(
            RefusalCode.WRL_ILLEGAL_PORT_PAIR,
            f"{edge.src} needs {output_port}, and {edge.dst} needs {input_port}",
        )


def _validate_route(route: Route, objects: dict[str, WorldObject], is_duplicate: bool) -> int:
    label = f"the route {route.source_id} ~~{route.route_tag}~~> {route.mailbox_id}"
    if "__" in label:
        raise Refusal(RefusalCode.WRL_UNSUPPORTED_FEATURE, f"{label}: a name cannot contain __")
    if is_duplicate:
        raise Refusal(RefusalCode.WRL_DUPLICATE_ROUTE, f"{label} is declared twice")
    clock = _get_declared_object(route.source_id, objects).config.get("clock", [None])
    if clock[0] != "once":
        raise Refusal(
            RefusalCode.WRL_ILLEGAL_ROUTE_ENDPOINT,
            f"{label} must start at a pulser that fires once",
        )
    if clock[1] == 0:
        raise Refusal(RefusalCode.WRL_EPOCH_RANGE, f"{label} cannot fire in epoch 0")
    mailbox = _get_declared_object(route.mailbox_id, objects)
    if mailbox.role != "mailbox":
        raise Refusal(RefusalCode.WRL_ILLEGAL_ROUTE_ENDPOINT, f"{label} must end at a mailbox")
    if not _is_within_bit_width(route.body, mailbox.config["w"]):
        raise Refusal(RefusalCode.WRL_NUMERIC_RANGE, f"{label} has a body too wide for its mailbox")
    return int(clock[1])
