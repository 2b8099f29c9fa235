"""Default values for optional callbacks."""


def ignore(*_args: object, **_kwargs: object) -> None:
    """Accept any arguments and do nothing."""
