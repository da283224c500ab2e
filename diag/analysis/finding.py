"""What a rule returns."""

from dataclasses import dataclass
from typing import Literal

from diag.analysis.study import Study

Severity = Literal["problem", "note"]


@dataclass(frozen=True)
class Finding:
    """A cause, the line to blame, this run's evidence, and the fix. Code stands in backticks."""

    id: str
    severity: Severity
    line: int | None
    source: str
    evidence: str
    fix: str
    summary: str = ""  # the whole finding in one sentence
    file: str | None = None
    device: str | None = None
    saving_bytes: int | None = None  # what the fix is expected to save, where that can be computed
    saving_s: float | None = None


class CannotCheck(Exception):
    """A rule lacks its evidence. The message says what is missing."""


_MISSING = {
    "blocks": "allocations were not traced",
    "growth": "memory was not measured by line",
    "engine": "the queue was not traced",
    "operators": "operators were not traced",
    "shapes": "input shapes were not recorded",
    "holders": "variables were not inspected",
}


def need(study: Study, *evidence: str) -> None:
    for each in evidence:
        if not study.has(each):
            raise CannotCheck(_MISSING[each])


def need_loop(study: Study) -> None:
    if not study.loops:
        raise CannotCheck("no loop of three or more steps ran")


def need_real_times(study: Study) -> None:
    if not study.times_are_real:
        raise CannotCheck("times on a virtual GPU mean nothing")


def found(
    study: Study,
    id: str,
    severity: Severity,
    site: int,
    summary: str,
    evidence: str,
    fix: str,
    device: str | None = None,
    saving_bytes: float | None = None,
    saving_s: float | None = None,
) -> Finding:
    place = study.places[site]
    return Finding(
        id,
        severity,
        place.line or None,
        place.source if place.file else "",
        sentence(evidence),
        fix,
        sentence(summary),
        place.file or None,
        device,
        None if saving_bytes is None else max(round(saving_bytes), 0),
        saving_s,
    )


def sentence(text: str) -> str:
    """Capitalise an opening word, but not a device, a file or a variable."""
    return text[0].upper() + text[1:] if text.startswith(("line ", "earlier ", "the ")) else text
