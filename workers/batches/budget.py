"""Track the usage of a batch's finished and running episodes against its budget."""

from travis.mailbox.budget import find_reached_limit, is_over_budget
from travis.mailbox.records import Budget, BudgetUsage, LimitReached
from travis.traaviis.batches.result_store import EpisodeResult


class BatchBudget:
    """A batch's budget, the usage charged to it, and the usage of its running episodes."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.spent = budget, BudgetUsage()
        self.running_episodes: list[EpisodeUsage] = []
        self._max_episode_spend: dict[str, BudgetUsage] = {}  # by candidate key

    @property
    def reached_limit(self) -> LimitReached | None:
        """The limit that has been reached or cannot be enforced, if any."""
        if (max_tokens := self.budget.tokens) and not (self.spent.tokens or self.spent.cost_known):
            return LimitReached("batch", "tokens", max_tokens, is_usage_unknown=True)
        return find_reached_limit(self.budget, self.spent, "batch")

    def charge(self, candidate_key: str, result: EpisodeResult) -> None:
        self.spent += result.budgeted_spend
        spend, has_usage_limit = result.spend, self.budget.usd or self.budget.tokens
        # An agent that crashed before reporting usage is not a sample of its cost.
        if result.is_final and (spend.usd or spend.tokens or not has_usage_limit):
            self._max_episode_spend[candidate_key] = _get_max_spend(
                spend, self._max_episode_spend.get(candidate_key, spend)
            )

    def can_start_episode(self, candidate_key: str) -> bool:
        """Return whether the budget covers one more episode of `candidate_key`.

        Each running episode is assumed to cost the maximum observed for its candidate, because
        some agents report their cost only when they exit.
        """
        if self.budget == Budget() or not self.running_episodes:
            return True
        if candidate_key not in self._max_episode_spend and any(
            usage.candidate_key == candidate_key for usage in self.running_episodes
        ):
            return False
        default_estimate = _get_max_spend(*self._max_episode_spend.values())
        running_estimates = (
            _get_max_spend(
                usage.spend, self._max_episode_spend.get(usage.candidate_key, default_estimate)
            )
            for usage in self.running_episodes
        )
        projected_spend = sum(
            running_estimates,
            self.spent + self._max_episode_spend.get(candidate_key, default_estimate),
        )
        return not is_over_budget(self.budget, projected_spend)

    def start_episode(self, candidate_key: str) -> EpisodeUsage:
        self.running_episodes.append(usage := EpisodeUsage(self, candidate_key))
        return usage


class EpisodeUsage:
    """The usage of one running episode."""

    def __init__(self, batch_budget: BatchBudget, candidate_key: str) -> None:
        self.batch_budget = batch_budget
        self.candidate_key = candidate_key
        self.spend = BudgetUsage()

    def update_and_check_budget(self, spend: BudgetUsage) -> bool:
        """Record `spend`, and return whether all episodes together exceed the budget."""
        self.spend = spend
        return is_over_budget(self.batch_budget.budget, spend + self.get_other_usage())

    def get_other_usage(self) -> BudgetUsage:
        """Return the usage of the batch's finished episodes and its other running ones."""
        other_episodes = (
            usage for usage in self.batch_budget.running_episodes if usage is not self
        )
        return sum((usage.spend for usage in other_episodes), self.batch_budget.spent)


def _get_max_spend(*spends: BudgetUsage) -> BudgetUsage:
    return BudgetUsage(
        tokens=max((spend.tokens for spend in spends), default=0),
        usd=max((spend.usd for spend in spends), default=0),
        seconds=max((spend.seconds for spend in spends), default=0),
    )
