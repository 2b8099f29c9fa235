"""The `memory` setting."""

from typing import Literal

import msgspec

from travis.actors.tools.base import PositiveInt
from travis.settings import Project, merge_stricter_limits

MemoryScope = Literal["project", "global"]


class MemorySettings(msgspec.Struct, frozen=True, rename="camel"):
    enabled: bool = False
    allowed_scopes: tuple[MemoryScope, ...] = ("project",)
    max_fact_bytes: PositiveInt = 65_536
    max_facts_per_scope: PositiveInt = 5000
    max_total_bytes: PositiveInt = 2**30
    recall_limit: PositiveInt = 20
    recall_bytes: PositiveInt = 32_768


def load_memory_settings(project: Project) -> MemorySettings:
    return merge_stricter_limits(project, "memory", MemorySettings)
