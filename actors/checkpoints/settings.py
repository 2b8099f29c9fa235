"""The `checkpoints` setting."""

import msgspec

from travis.actors.tools.base import PositiveInt
from travis.settings import Project, merge_stricter_limits


class CheckpointSettings(msgspec.Struct, frozen=True, rename="camel"):
    """The limits apply to each workspace separately."""

    enabled: bool = True
    max_file_bytes: PositiveInt = 32 * 2**20
    max_files: PositiveInt = 100_000
    max_store_bytes: PositiveInt = 2**30
    max_turns: PositiveInt = 100
    max_age_days: PositiveInt = 30


def load_checkpoint_settings(project: Project) -> CheckpointSettings:
    """Return the user's settings, with each limit lowered to the project's if that is lower."""
    return merge_stricter_limits(project, "checkpoints", CheckpointSettings)
