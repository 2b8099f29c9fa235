"""Register `/lsp`, and the `lsp` tool if the `languageServers` setting is not empty."""

from travis.actors.agent import AgentConfig
lazy from travis.actors.lsp.tool import LanguageServers


def register_feature(config: AgentConfig) -> AgentConfig:
    project = config.project
    if any(
        file.values.get("languageServers")
        for file in (project.user_settings, project.project_settings)
    ):
        return LanguageServers(project).register_feature(config)
    return config.extend_lists(commands=[lambda: LanguageServers(project).get_commands()])
