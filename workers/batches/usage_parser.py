"""Parse an agent's token and cost usage from its JSON output lines."""

import os
from collections.abc import Sequence

from travis.actors.external.event_parsers import EVENT_PARSERS, UsageReport, sum_metrics
from travis.actors.external.output_collector import (
    LineSplitter,
    OutputCollector,
    UsageTotals,
    parse_json_object,
)
from travis.callbacks import ignore
from travis.mailbox.records import BudgetUsage


class UsageParser:
    """Parses the JSON events of a supported agent, and the `usage` lines of any command."""

    def __init__(self, argv: Sequence[str]) -> None:
        program = os.path.basename(argv[0])
        self._parse_event = EVENT_PARSERS.get("pi" if program == "travis234" else program)
        self._output_collector = OutputCollector(ignore, self._add_spend, UsageTotals())
        self._has_agent_events = False
        self.spend = BudgetUsage()
        self.exited_successfully = False
        self.is_agent_running = True
        self.output_sink = LineSplitter(self._parse_line)

    def _parse_line(self, line: str) -> None:
        if not (line.startswith("{") and (event := parse_json_object(line))):
            return
        if event.get("type") == "usage":
            usd = sum_metrics(event, "usd") if isinstance(event.get("usd"), int | float) else None
            self._output_collector.add_event(UsageReport(int(sum_metrics(event, "tokens")), usd))
        elif self._parse_event:
            self._has_agent_events = True
            for parsed_event in self._parse_event(event):
                self._output_collector.add_event(parsed_event)

    def _add_spend(self, spend: BudgetUsage) -> None:
        self.spend += spend

    def mark_agent_exited(self) -> None:
        """Record that the agent has exited, and parse its last unterminated line."""
        self.is_agent_running = False
        self.output_sink.flush()

    def finalize(self, agent_ran: bool) -> None:
        """Mark the cost as unknown if the agent did work and reported no cost."""
        was_idle = not self.spend.tokens and (self._has_agent_events or not agent_ran)
        if not (self._output_collector.has_reported_cost or was_idle):
            self.spend += BudgetUsage(cost_known=False)
