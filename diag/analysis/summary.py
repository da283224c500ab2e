"""The answer in a sentence, the annotated source, and the budget check."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from diag.analysis.finding import Finding, sentence
from diag.analysis.rules import ABOUT_TIME, FATAL
from diag.analysis.study import Place, Study, total
from diag.trace import EARLIER, Device
from diag.units import GIB, count, duration, size

Focus = Literal["memory", "time"]

VIRTUAL = "The GPU is virtual: its sizes are MXNet's own, but its values and times mean nothing."
WORKSPACE_LIMIT = GIB  # the default `workspace` of a convolution
_CONTEXT = 2  # lines shown around those that did something, in a long file
_SHORT_FILE = 40
_MAX_LINES = 60


def basis(device: Device) -> str:
    return f"{device.basis}, virtual" if device.virtual else device.basis


def in_order(findings: list[Finding], focus: Focus) -> list[Finding]:
    """Failures, then problems, then notes; within each, those about `focus` first."""
    return sorted(
        findings,
        key=lambda each: (
            each.severity != "problem",
            each.id not in FATAL,
            (each.id in ABOUT_TIME) != (focus == "time"),
        ),
    )


def verdict(study: Study, findings: list[Finding], focus: Focus) -> str:
    if findings:
        first = in_order(findings, focus)[0]
        if first.severity == "problem" or (first.id in ABOUT_TIME) == (focus == "time"):
            return first.summary
    answer = _about_time(study) if focus == "time" else _about_memory(study)
    return sentence(f"{answer}; no problem found." if study.has("growth") else f"{answer}.")


def _about_memory(study: Study) -> str:
    device = study.main_device
    if device is None or device.peak_bytes is None:
        return "No memory was in use" if study.has("blocks") else _about_time(study)
    what = "" if study.has("growth") else f"{device.measure} "
    text = f"{device.name} {what}peaked at {size(device.peak_bytes)} ({basis(device)})"
    rows = study.holdings(device.name)
    held = total(rows, lambda row: study.places[row.site], lambda row: row.at_peak_bytes)
    if held:
        place, amount = next(iter(held.items()))
        return f"{text}, with {size(amount)} of it from {place.label}"
    if device.start_bytes is not None and device.end_bytes is not None:
        text += f", going from {size(device.start_bytes)} to {size(device.end_bytes)}"
    return text


def _about_time(study: Study) -> str:
    trace = study.trace
    if not study.times_are_real:
        launched = sum(row.count for row in trace.work)
        return f"{count(launched, 'operator')} ran, but a virtual GPU cannot say how long they take"
    text = f"the run took {duration(trace.total_s)}"
    if study.compute and study.has("engine"):
        place, seconds = next(iter(study.compute.items()))
        everything = sum(study.compute.values())
        return f"{text}, and {place.label} launched {seconds / everything:.0%} of its compute"
    if trace.python and not study.has("engine"):
        top = max(trace.python, key=lambda row: row.seconds)
        text += f", about {duration(top.seconds)} of it (sampled) on {study.where(top.site)}"
    return text


def caveats(study: Study, focus: Focus) -> list[str]:
    """What the reader must know before trusting the figures."""
    trace = study.trace
    lines = [VIRTUAL] if trace.virtual else []
    if trace.error and not trace.failure:
        lines.append(f"The code ended with {trace.error}")
    lines += trace.notes
    if (device := study.main_device) and (span := workspace_range(study, device)):
        low, high = ((device.peak_bytes or 0) + change for change in span)
        lines.append(
            f"The peak is {size(low)} with no workspace, and {size(high)} at MXNet's limit."
        )
    if focus == "time" and not study.has("operators"):
        lines.append(
            "Operators, waits and the queue cannot be seen here. A line's time is how long Python "
            "stood on it, which may be a wait for work that other lines launched."
        )
    return lines


def workspace_range(study: Study, device: Device) -> tuple[int, int] | None:
    """By how much a virtual GPU's peak changes with no cuDNN workspace, and with the most."""
    operators = (row.operator.lower() for row in study.trace.work if row.device == device.name)
    if not device.virtual or not any("convolution" in name for name in operators):
        return None
    held = sum(row.at_peak_bytes for row in study.holdings(device.name) if row.kind == "workspace")
    return -held, max(WORKSPACE_LIMIT - held, 0)


def over_budget(study: Study, budget: int) -> str | None:
    """A message if a peak is above `budget`. When GPUs were used, only they count."""
    used = [device for device in study.trace.devices if device.name in study.active]
    for device in [each for each in used if each.is_gpu] or used or study.trace.devices:
        peak, what = device.peak_bytes or 0, "peaked at"
        if device.measure == "resident memory":  # most of it is the interpreter
            peak, what = peak - (device.start_bytes or 0), "grew by"
        if peak > budget:
            return (
                f"{device.name} {what} {size(peak)} ({peak:,} bytes; {basis(device)}), "
                f"above the budget of {size(budget)}"
            )
    return None


@dataclass
class Annotated:
    place: Place
    text: str  # with its indentation
    figures: dict[str, float] = field(default_factory=dict)
    called: bool = False  # some of its figures belong to lines that it called
    after_gap: bool = False


def annotate(study: Study, device: str | None) -> list[tuple[str, list[Annotated]]]:
    """The source by file, the recorded code first. Bytes are those of `device`."""
    trace = study.trace
    figures: dict[Place, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    callers: set[Place] = set()

    def add(site: int, **values: float) -> None:
        place, caller = study.places[site], study.caller(site)
        for name, value in values.items():
            for each in {place, caller} if value else ():
                figures[each][name] += value
            if value and caller != place and name != "python":
                callers.add(caller)

    for held in study.holdings(device or ""):
        retained = 0 if held.site == EARLIER else held.end_bytes
        add(
            held.site, allocated=held.allocated_bytes, at_peak=held.at_peak_bytes, retained=retained
        )
    for work in trace.work:
        add(work.site, ops=work.count, compute=work.compute_s)
    for row in trace.activity:
        add(row.site, enqueue=row.enqueue_s, blocked=row.blocked_s)
    for share in trace.python:
        if not study.has("engine") or share.idle_s >= 0.05 * trace.total_s:
            add(share.site, python=share.idle_s if study.has("engine") else share.seconds)

    files = []
    busiest = _busiest(figures)
    for file in sorted(
        {p.file for p in busiest if p.file}, key=lambda f: (f != trace.main_file, f)
    ):
        source = trace.sources.get(file, {})
        active = {place.line for place in busiest if place.file == file}
        whole = file == trace.main_file and len(source) <= _SHORT_FILE
        reach = _CONTEXT if file == trace.main_file else 0
        near = {n + step for n in active for step in range(-reach, reach + 1)}
        rows, previous = [], 0
        for number in sorted(active | (source.keys() if whole else near & source.keys())):
            place = study.at(file, number)
            gap = bool(previous) and number > previous + 1
            rows.append(
                Annotated(
                    place, source.get(number, ""), figures.get(place, {}), place in callers, gap
                )
            )
            previous = number
        files.append((file, rows))
    others = [Annotated(p, p.source, values) for p, values in figures.items() if not p.file]
    return files + ([("", others)] if others and (files or study.has("growth")) else [])


def _busiest(figures: dict[Place, dict[str, float]]) -> list[Place]:
    """At most _MAX_LINES lines: those with the largest share of any one figure."""
    tops: dict[str, float] = defaultdict(float)
    for values in figures.values():
        for name, value in values.items():
            tops[name] = max(tops[name], value)
    ranked = sorted(figures, key=lambda p: -max(v / tops[name] for name, v in figures[p].items()))
    return ranked[:_MAX_LINES]
