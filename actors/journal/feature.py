"""The operation journal, unless `operations.mode` disables it."""

from travis.actors.agent import AgentConfig
from travis.actors.journal.recorder import attach_journal_recorder, load_journal_settings
lazy from travis.actors.journal.reader import OPERATIONS_COMMAND


def register_feature(config: AgentConfig) -> AgentConfig:
    is_enabled = load_journal_settings(config.project).mode == "observe"
    return config.extend_lists(
        attachments=[attach_journal_recorder] if is_enabled else [],
        commands=[lambda: [OPERATIONS_COMMAND]],
    )
