"""The exception for failures that are reported to the user, and related helpers."""


class TravisError(Exception):
    """An expected failure. `code` is stable; the message names the cause and the next step."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def unwrap_exception_group(error: BaseException) -> BaseException:
    """Return the first leaf exception of `error`, which nested nurseries may have wrapped."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def require(condition: object, code: str, message: str) -> None:
    if not condition:
        raise TravisError(code, message)
