"""Lays out a profile."""

import ntpath
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pandas as pd

from diag.analysis import summary, tables
from diag.analysis.finding import Finding
from diag.analysis.study import Study
from diag.analysis.summary import Annotated, Focus
from diag.analysis.timeline import timeline
from diag.units import count, duration, size
from diag.views.page import Card, Cell, Page, Row, Table, amount, code, row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TOP = 12  # rows of a ranking

# A figure of the annotated source: its header, its format and its colour.
_COLUMNS: dict[str, tuple[str, Callable[[float], str], str]] = {
    "at_peak": ("At peak", size, "memory"),
    "allocated": ("Allocated", size, ""),
    "retained": ("Retained", size, "memory"),
    "compute": ("Compute", duration, "time"),
    "blocked": ("Blocked", duration, "wait"),
    "enqueue": ("Enqueue", duration, ""),
    "python": ("Python", duration, "wait"),
    "ops": ("Ops", lambda number: f"{number:,.0f}", ""),
}
_SHOWN = {
    "memory": ("at_peak", "allocated", "retained", "compute", "blocked"),
    "time": ("compute", "blocked", "enqueue", "python", "ops", "at_peak"),
}


def anchor(file: str | None, line: int | None) -> str:
    return f"L{zlib.crc32(file.encode(errors='replace')):x}-{line}" if file else ""


def build(study: Study, findings: list[Finding], unchecked: dict[str, str], focus: Focus) -> Page:
    findings = summary.in_order(findings, focus)
    over_time = timeline(study)
    verdict = summary.verdict(study, findings, focus)
    leads = findings and findings[0].summary == verdict

    def chart() -> "Figure":
        from diag.views import charts

        return charts.timeline(study, over_time, focus)

    page = Page(
        study.trace.title or ntpath.basename(study.trace.main_file) or "Profile",
        verdict,
        findings[0].severity if leads else "fine" if study.has("growth") else "note",
        _figures(study),
        summary.caveats(study, focus),
        [
            Card(each, study.at(each.file, each.line).label, anchor(each.file, each.line))
            if each.file and each.line
            else Card(each, "", "")
            for each in findings
        ],
        chart if len(over_time) else None,
        sparklines=list(_sparklines(study, over_time)),
    )
    found = [
        *source_tables(study, findings, focus),
        _layers(study),
        _waits(study, folded=focus != "time"),
        _devices(study, over_time, folded=focus != "memory"),
        _kinds(study),
        _pools(study),
        _holders(study),
        _shapes(study),
        _operators(study, folded=study.has("engine")),
        _unchecked(unchecked),
        _environment(study),
    ]
    page.tables = [table for table in found if table.rows]
    return page


def _figures(study: Study) -> list[tuple[str, str]]:
    figures = []
    device, trace = study.main_device, study.trace
    if device and device.peak_bytes is not None:
        figures.append((f"{device.name} peak, {summary.basis(device)}", size(device.peak_bytes)))
        if device.reserved_peak_bytes is not None:
            figures.append(("reserved", size(device.reserved_peak_bytes)))
        figures.append(("at the end", size(device.end_bytes)))
    if study.times_are_real:
        figures.append(("time", duration(trace.total_s)))
    if study.main_loop:
        figures.append(("steps", f"{study.main_loop.steps:,}"))
    if study.has("engine"):
        figures.append(("deepest queue", f"{study.queue_peak:,}"))
    return figures


def _sparklines(study: Study, over_time: pd.DataFrame) -> Iterator[tuple[str, list[float], str]]:
    width, device = 48, study.main_device
    if device is None:
        return
    rows = over_time[over_time["device"] == device.name]
    elapsed = rows["time_s"] - rows["time_s"].min()
    slots = (elapsed / (elapsed.max() or 1) * (width - 1)).fillna(0).astype(int)
    for column, label, show in (
        ("live_bytes", device.name, size),
        ("queue_depth", "queue", lambda top: count(int(top), "operator")),
    ):
        groups = rows[column].groupby(slots)
        carried = groups.last().reindex(range(width)).ffill()
        values = groups.max().reindex(range(width)).fillna(carried).fillna(0)
        if values.max() > 0:
            yield label, values.tolist(), show(values.max())


def source_tables(study: Study, findings: list[Finding], focus: Focus) -> Iterator[Table]:
    device = study.main_device
    files = summary.annotate(study, device.name if device else None)
    lines = [line for _, listing in files for line in listing]
    tops: dict[str, float] = defaultdict(float)
    for line in lines:
        for name, value in line.figures.items():
            tops[name] = max(tops[name], value)
    names = [name for name in _SHOWN[focus] if tops[name]]
    if not study.times_are_real:
        names = [name for name in ("at_peak", "allocated", "retained", "ops") if tops[name]]
    elif not study.has("engine") and tops["python"] and "python" not in names:
        names.append("python")
    slowest = max(tops[name] for name in _COLUMNS if _COLUMNS[name][1] is duration)
    scale = {name: slowest if _COLUMNS[name][1] is duration else tops[name] for name in names}
    scale["retained"] = max(tops["at_peak"], tops["retained"])
    marks = {(each.file, each.line): each.severity for each in reversed(findings)}

    def source_row(line: Annotated) -> Row:
        place = line.place
        cells = [
            Cell(str(place.line or ""), muted=True),
            Cell(line.text, code=True, muted=not place.file),
        ]
        for name in names:
            _, show, tone = _COLUMNS[name]
            cell = amount(line.figures.get(name, 0), scale[name], show, tone)
            if line.called and cell.text:
                cell = Cell(f"({cell.text})", muted=True)
            cells.append(cell)
        return Row(cells, marks.get((place.file, place.line), ""), anchor(place.file, place.line))

    rows = []
    for file, listing in files:
        if file and (file != study.trace.main_file or len(study.trace.sources) > 1):
            rows.append(row("", Cell(ntpath.basename(file), tone="heading"), *[""] * len(names)))
        for line in listing:
            if line.after_gap:
                rows.append(row(Cell("…", muted=True), *[""] * (len(names) + 1)))
            rows.append(source_row(line))
    notes = [f"Bytes are on {device.name} ({summary.basis(device)})."] if device else []
    if "compute" in names:
        notes.append("Compute is charged to the line that launched it.")
    if "python" in names:
        notes.append(f"Python time is sampled{', with the engine idle' * study.has('engine')}.")
    if any(line.called for line in lines):
        notes.append("Figures in brackets include the lines that were called.")
    headers = [">", "Line", *(f">{_COLUMNS[name][0]}" for name in names)]
    yield Table("Source", headers, rows, " ".join(notes))


def _layers(study: Study) -> Table:
    frame = tables.layers(study)
    if study.main_device:
        frame = frame[frame["device"] == study.main_device.name]
    frame = frame[(frame["at_peak_bytes"] > 0) | study.times_are_real]
    kinds = [kind for kind in tables.KINDS if frame[tables.kind_column(kind)].any()]
    top, slowest = frame["at_peak_bytes"].max(), frame["compute_s"].max()
    timed = study.times_are_real
    rows = [
        row(
            code(layer["layer"]),
            amount(layer["at_peak_bytes"], top, size),
            *(amount(layer[tables.kind_column(kind)], top, size, "") for kind in kinds),
            *([amount(layer["compute_s"], slowest, duration, "time")] if timed else []),
        )
        for layer in frame.head(_TOP).to_dict("records")
    ]
    headers = [
        "Layer",
        ">At peak",
        *(f">{kind.capitalize()}" for kind in kinds),
        *[">Compute"] * timed,
    ]
    note = f"The largest {_TOP} of {len(frame)}." if len(frame) > _TOP else ""
    return Table("Layers", headers, rows, note, folded=True)


def _waits(study: Study, folded: bool) -> Table:
    frame = tables.waits(study).head(_TOP if study.times_are_real else 0)
    top = frame["waited_s"].max()

    def label(file: str, line: int) -> str:
        return study.at(file, line).label if file else ""

    rows = [
        row(
            label(wait["file"], wait["line"]),
            label(wait["launch_file"], wait["launch_line"]),
            code(wait["launch_source"]),
            amount(wait["waited_s"], top, duration, "wait"),
        )
        for wait in frame.to_dict("records")
        if wait["waited_s"] >= top / 200
    ]
    return Table("Waits", ["Wait on", "For work from", "", ">Time"], rows, folded=folded)


def _devices(study: Study, over_time: pd.DataFrame, folded: bool) -> Table:
    """Each device at its peak, from the arrays outwards."""
    rows = []
    pooled = any(device.pool for device in study.trace.devices)
    for name, device in sorted(study.devices.items(), key=lambda item: not item[1].is_gpu):
        levels = over_time[over_time["device"] == name]
        at = (
            levels.loc[levels["live_bytes"].idxmax()]
            if levels["live_bytes"].notna().any()
            else None
        )
        cells = [name, size(device.start_bytes), size(device.peak_bytes), size(device.end_bytes)]
        for column in ("rounding_bytes", "cached_bytes", "other_bytes") if pooled else ():
            cells.append(size(at[column]) if device.pool and at is not None else "")
        resident = levels["resident_bytes"].max()
        shown = resident == resident and device.measure != "resident memory"
        rows.append(
            row(
                *cells,
                size(resident) if shown else "",
                f"{device.measure}, {summary.basis(device)}",
            )
        )
    split = [">+ Rounding", ">+ Cached", ">+ Context, others"] if pooled else []
    headers = ["Device", ">Start", ">Peak", ">End", *split, ">Resident", "Basis"]
    notes = ["The + columns add up, at the peak, to what the card showed in use."] if pooled else []
    if any(each.cells[-2].text for each in rows):
        notes.append("Resident is the whole process at its largest (sampled).")
    else:
        del headers[-2]
        for each in rows:
            del each.cells[-2]
    return Table("Devices", headers, rows, " ".join(notes), folded)


def _kinds(study: Study) -> Table:
    frame = tables.kinds(study)
    top = frame.max().max()
    rows = [
        row(str(name), *(amount(value, top, size) for value in values))
        for name, values in frame.iterrows()
        if values.iloc[:-1].sum() > values.sum() / 100
    ]
    headers = ["Device", *(f">{kind.capitalize()}" for kind in tables.KINDS)]
    return Table("The peak by kind", headers, rows, folded=True)


def _pools(study: Study) -> Table:
    rows = []
    for device in study.trace.devices:
        room = (device.capacity_bytes or 0) - (device.outside_bytes or 0)
        for pool, peak in device.predicted.items():
            remark = "in use" if pool == device.pool else "would not fit" if 0 < room < peak else ""
            rows.append(
                row(device.name, pool, amount(peak, max(device.predicted.values()), size), remark)
            )
    note = "Estimated by replaying this run's requests. A change of pool needs a fresh process."
    return Table(
        "Under each pool type", ["Device", "Pool", ">Reserved", ""], rows, note, folded=True
    )


def _holders(study: Study) -> Table:
    holders = study.trace.holders[:_TOP]
    top = max((each.held_bytes for each in holders), default=0)
    rows = [
        row(
            code(h.name),
            h.how,
            h.device,
            study.places[h.site].label,
            amount(h.held_bytes, top, size),
        )
        for h in holders
        if h.held_bytes >= top / 100
    ]
    headers = ["Holder", "As", "Device", "Allocated by", ">Held"]
    return Table("Who holds what is left", headers, rows, folded=True)


def _shapes(study: Study) -> Table:
    frame = tables.shapes(study)
    real = study.times_are_real
    rows = [
        row(
            study.at(each["file"], each["line"]).label,
            code(each["name"]),
            *(f"{each[name]:,}" for name in ("calls", "shapes", "tunings")),
            *(duration(each[name]) if real else "" for name in ("first_s", "repeat_s")),
            f"{len(each['buckets'])}, with {each['padding']:.0%} padding",
        )
        for each in frame[frame["padding"].notna()].head(_TOP).to_dict("records")
    ]
    headers = ["Line", "Call", ">Calls", ">Shapes", ">Tunings", ">First seen", ">Repeat", "Buckets"]
    return Table("Input shapes", headers, rows, folded=True)


def _operators(study: Study, folded: bool) -> Table:
    frame = tables.operators(study).head(_TOP if study.times_are_real else 0)
    top = frame["compute_s"].max()
    rows = [
        row(
            code(op["operator"][:60]),
            op["device"],
            f"{op['ops']:,}",
            amount(op["compute_s"], top, duration, "time"),
        )
        for op in frame.to_dict("records")
    ]
    return Table("Operators", ["Operator", "Device", ">Runs", ">Compute"], rows, folded=folded)


def _unchecked(unchecked: dict[str, str]) -> Table:
    by_reason = defaultdict(list)
    for name, reason in unchecked.items():
        by_reason[reason].append(name)
    rows = [row(", ".join(names), reason) for reason, names in by_reason.items()]
    return Table("Could not check", ["Findings", "Because"], rows, folded=True)


def _environment(study: Study) -> Table:
    trace = study.trace
    facts = {"Recorded": trace.created} if trace.created else {}
    facts |= trace.environment | {d.name: d.card for d in trace.devices if d.card}
    rows = [row(name, value) for name, value in facts.items()]
    rows += [row(code(name), code(value)) for name, value in trace.settings.items()]
    return Table("Environment", ["", ""], rows, report_only=True)
