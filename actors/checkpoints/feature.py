"""Register the recorder of workspace checkpoints."""

from travis.actors.agent import AgentConfig
from travis.actors.checkpoints.recorder import attach_checkpoint_recorder


def register_feature(config: AgentConfig) -> AgentConfig:
    return config.extend_lists(attachments=[attach_checkpoint_recorder])
