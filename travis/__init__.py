"""Travis: a coding agent that hands work to durable workers and checks their claims."""

# Every command imports this package, so the SDK is loaded on first use.
lazy from travis.ui.sdk.blocking_app import CodingApp
lazy from travis.ui.sdk.harness import AgentHarness
lazy from travis.ui.sdk.harness_config import AgentHarnessConfig
lazy from travis.workers import api as orchestration

__version__ = "0.1.0"
__all__ = ["AgentHarness", "AgentHarnessConfig", "CodingApp", "orchestration"]
