"""Lower WRL source text to the artifact from which its `sem-` id is computed."""

from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.wrl.desugar import desugar_source
from travis.traaviis.wrl.parser import PORTS_BY_ROLE, PROFILE, parse_world
from travis.traaviis.wrl.validation import validate_world


def lower_world(source: str) -> Document:
    """Return the artifact for `source`, or raise `Refusal` with the Forge engine's error code."""
    world = parse_world(desugar_source(source))
    world.objects.sort(key=lambda item: (item.name, item.role))
    world.edges.sort()
    world.routes.sort(key=lambda route: route[:3])
    validate_world(world)
    has_mailbox = any(item.role == "mailbox" for item in world.objects)
    artifact: Document = {
        "ir_version": "1.1" if has_mailbox else "1.0",
        "profile_id": PROFILE,
        "schemas": {
            "epoch_input_schema": "EpochInputV1",
            "observable_schema": "EpochResultV1",
            "runtime_state_schema": "RuntimeStateV1_1" if has_mailbox else "RuntimeStateV1",
        },
        "semantic_policies": {
            "admit_policy_id": "admit_mailbox_deliver_all_v1"
            if has_mailbox
            else "admit_candidate_min_firstreceipt_v1",
            "film_schema_id": "film.v0.7.mailbox.v1" if has_mailbox else "film.v0.7",
            "numeric_policy_ids": ["POLICY_FORGE"],
            "rulepack_id": "forge.world.core.rules.v1",
        },
        "objects": [
            {
                "object_id": item.name,
                "role": item.role.capitalize(),
                "state_schema_ref": f"state.{item.role}.v1",
                "ports": PORTS_BY_ROLE[item.role],
                "static_config": item.config,
            }
            for item in world.objects
        ],
        "edges": [edge._asdict() for edge in world.edges],
    }
    if world.routes:
        artifact["async_routes"] = [route._asdict() for route in world.routes]
    return artifact
