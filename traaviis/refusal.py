"""The exception type of the evaluation library."""

from travis.errors import TravisError


class Refusal(TravisError):
    """An error with a stable `code`. `detail` holds related values, which are JSON-serializable."""

    def __init__(self, code: str, message: str, **detail: object) -> None:
        super().__init__(code, message)
        self.detail = detail
