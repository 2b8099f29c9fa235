from travis.ui.sdk.blocking_app import CodingApp as CodingApp
from travis.ui.sdk.harness import AgentHarness as AgentHarness
from travis.ui.sdk.harness_config import AgentHarnessConfig as AgentHarnessConfig
from travis.workers import api

__version__: str
orchestration = api
