"""The run failed, or stopped moving."""

from collections.abc import Iterator

from diag.analysis.finding import CannotCheck, Finding, found, need
from diag.analysis.study import Study, total
from diag.trace import EARLIER, UNTRACED, Sample
from diag.units import GIB, duration, size

LOGGED_STALL_S = 300.0  # longer than an evaluation or a checkpoint keeps a card idle


def out_of_memory(study: Study) -> Iterator[Finding]:
    failure = study.trace.failure
    if failure is None:
        need(study, "growth")
        return
    device = study.devices[failure.device]
    rows = study.holdings(device.name)
    by_line = total(rows, lambda row: study.places[row.site], lambda row: row.at_failure_bytes)
    by_kind = total(rows, lambda row: row.kind, lambda row: row.at_failure_bytes)

    asked = "more" if failure.request_bytes is None else size(failure.request_bytes)
    what = " in ".join(filter(None, (failure.operator, failure.layer)))
    evidence = f"{study.where(failure.site)} asked for {asked}{f' ({what})' if what else ''}"
    evidence += f" while {size(failure.live_bytes)} was live"
    if device.capacity_bytes:
        evidence += f" on a card of {size(device.capacity_bytes)}"
    if device.outside_bytes:
        evidence += f", of which {size(device.outside_bytes)} is context or other processes"
    if by_line:
        held = (f"{place.label} ({size(amount)})" for place, amount in list(by_line.items())[:4])
        evidence += f". It was held by {', '.join(held)}"
    earlier = [h for h in study.trace.holders if (h.site, h.device) == (EARLIER, device.name)]
    if earlier and earlier[0].held_bytes * 10 >= (failure.live_bytes or 0):
        evidence += f"; the earlier memory is mostly `{earlier[0].name}`"
    if failure.surfaced not in (UNTRACED, failure.site):
        evidence += f". The error surfaced later, at the wait on {study.where(failure.surfaced)}"

    room = (device.capacity_bytes or 0) - (device.outside_bytes or 0)
    kind = next(iter(by_kind), "other")
    if (device.outside_bytes or 0) > max(room, 2 * GIB):
        fix = "Other processes hold most of the card: end them, or choose another card."
    elif not by_line or (failure.request_bytes or 0) > room > 0:
        fix = "This one request is more than there is room for: make it smaller, or work in pieces."
    elif kind == "activations":
        fix = (
            "Activations fill the memory: use a smaller batch. `diag.max_batch` finds the largest."
        )
    elif kind in ("parameters", "gradients", "optimiser state"):
        fix = "The model itself fills the memory: make it smaller, or use a larger card."
    else:
        fix = f"Free what {next(iter(by_line)).label} holds before this request, or shrink it."
    if study.trace.framework == "mxnet":
        fix += " Then restart the kernel: after this error MXNet's later operators keep failing."
    summary = f"{device.name} ran out of memory when {study.where(failure.site)} asked for {asked}."
    yield found(
        study, "out-of-memory", "problem", failure.site, summary, f"{evidence}.", fix, device.name
    )


def stall(study: Study) -> Iterator[Finding]:
    if not study.has("engine"):
        yield from _idle_cards(study)
        return
    if not study.trace.stalls:
        return
    worst = max(study.trace.stalls, key=lambda each: each.seconds)
    operator = worst.operator or "an operator"
    where = study.where(worst.site)
    evidence = f"From {duration(worst.time_s)} on, nothing finished for {duration(worst.seconds)}."
    if worst.blocked not in (UNTRACED, worst.site):
        evidence += f" Python stood at {study.where(worst.blocked)}, which is not to blame."
    if worst.operator.startswith("Custom"):
        fix = (
            "This operator runs your own Python: find what its `forward` or `backward` is waiting "
            "for (a lock, a queue, a file), and take that out of the operator."
        )
    else:
        fix = (
            f"If {operator} really needs this long, split its input, or raise `--stall-after`. If "
            "it never ends, restart the kernel and check the driver with `diag doctor`."
        )
    summary = (
        f"The engine was stuck for {duration(worst.seconds)} in {operator}, launched by {where}."
    )
    yield found(study, "stall", "problem", worst.site, summary, evidence, fix)


def _idle_cards(study: Study) -> Iterator[Finding]:
    """In a log, a stall is a card that was busy, keeps its memory, and does nothing to the end."""
    if not study.has("utilisation"):
        raise CannotCheck("the queue was not traced")
    for name, device in study.devices.items():
        rows = [s for s in study.trace.samples if s.device == name and s.utilisation is not None]
        busy: Sample | None = next((row for row in reversed(rows) if row.utilisation), None)
        if busy is None or not busy.used_bytes or not device.is_gpu:
            continue
        quiet = rows[-1].time_s - busy.time_s
        if quiet >= LOGGED_STALL_S and (rows[-1].used_bytes or 0) >= max(busy.used_bytes / 2, GIB):
            yield found(
                study,
                "stall",
                "note",
                UNTRACED,
                f"{name} did nothing for the last {duration(quiet)} but kept its memory.",
                f"Utilisation was 0% from {duration(busy.time_s)} on, with "
                f"{size(rows[-1].used_bytes)} in use. A log cannot tell a hang from idling.",
                "If the job should be running, run it with `diag run` to see the stuck operator.",
                name,
            )
