"""The exceptions that diag raises."""

from typing import Any


class DiagError(Exception):
    """Something that diag cannot do. The message says why, and how to mend it."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of diag's own frames, which would tell the user nothing.
        return [f"{type(self).__name__}: {self}"]


class InputError(DiagError, ValueError):
    """An argument or a file that diag cannot use."""


class BudgetExceeded(DiagError):
    """The peak was above `--budget`."""


class TrialError(DiagError):
    """A trial did not finish.

    `reason` is "out-of-memory", "error", "crash" or "timeout". `profile` is what was recorded
    until then, or None if the process was lost.
    """

    def __init__(self, message: str, reason: str = "error", profile: Any = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.profile = profile


def describe(error: BaseException) -> str:
    """An exception in one line. MXNet puts its C++ stack first and the message last."""
    try:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    except Exception:
        lines = []
    name = type(error).__name__
    if not lines:
        return name
    message = lines[-1] if lines[0].startswith("Traceback") else lines[0]
    return f"{name}: {message.removeprefix(f'{name}: ')}"[:500]
