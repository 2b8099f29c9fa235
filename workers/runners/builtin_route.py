"""Select and validate the model of a `travis` worker, without importing the agent."""

from collections.abc import Callable

import msgspec

from travis.actors.providers.catalog.pricing import has_known_cost
from travis.actors.providers.catalog.selection import ModelChoice, resolve_role_route, select_route
from travis.actors.providers.types import Route
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import Budget, LaunchConfig
from travis.settings import Project
lazy from travis.actors.extensions.startup import preload_extensions


def select_worker_route(
    choice: ModelChoice, project: Project, warn: Callable[[str], object] = ignore
) -> Route:
    route = select_route(choice, project, warn)
    is_explicit = choice.model or choice.provider or choice.base_url
    return route if is_explicit else resolve_role_route("worker", route, choice, project)


def validate_launch(
    launch: LaunchConfig, project: Project, budget: Budget, warn: Callable[[str], object]
) -> None:
    choice = msgspec.convert(launch.choice, ModelChoice)
    try:
        route = select_worker_route(choice, project, warn)
    except TravisError as error:
        # An extension may provide the model.
        if error.code != ErrorCode.NO_MODEL or not preload_extensions(project):
            raise
        route = select_worker_route(choice, project, warn)
    if budget.usd and not has_known_cost(route):
        raise TravisError(
            ErrorCode.UNKNOWN_COST,
            f"The price of {route.model.label} is unknown, so a cost limit cannot be enforced. "
            "Set its `cost` in models.json, or limit tokens or time instead.",
        )
