"""Lays out the result of a batch search."""

from typing import TYPE_CHECKING

import pandas as pd

from diag.analysis import rules, summary
from diag.analysis.batch import Search
from diag.units import size
from diag.views import profile_page
from diag.views.page import Page, Table, row

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _verdict(search: Search, card: str) -> str:
    best = search.best
    if best is None:
        return f"Not even batch 1 fits {card}."
    if search.flat:
        return (
            f"Memory does not depend on the batch: {size(best.needed)} at every size up to "
            f"{best.batch_size:,}. Does the function use its argument?"
        )
    if search.smallest_failure is None:
        return f"Batch {best.batch_size:,}, the limit of the search, fits {card}."
    text = f"The largest batch on {card} is {best.batch_size:,}"
    if span := search.batch_range():
        text += f" (estimated: {span[0]:,} with the most cuDNN workspace, {span[1]:,} with none)"
    return f"{text}."


def build(search: Search, runs: pd.DataFrame, title: str, notes: list[str]) -> Page:
    study, cost = (search.best or search.runs[0]).study, search.cost
    device = study.main_device if study else None
    page = Page(
        title,
        _verdict(search, f"the {device.card}" if device and device.card else "the card"),
        "fine" if search.best and search.repeatable and not search.flat else "problem",
        caveats=notes,
        chart_title="Memory against batch size",
    )
    if cost and device:
        page.figures = [("fixed", size(cost.fixed)), ("per sample", size(cost.per_sample))]
        page.figures += [
            ("context", size(device.outside_bytes)),
            ("card", size(device.capacity_bytes)),
        ]

        def chart() -> "Figure":
            from diag.views import charts

            heading = f"Memory needed ({summary.basis(device)})"
            return charts.batches(runs, cost.fixed, cost.per_sample, search.room or 0, heading)

        page.chart = chart
    if study:
        details = profile_page.build(study, *rules.diagnose(study), "memory")
        page.cards = [card for card in details.cards if card.finding.id == "out-of-memory"]
        page.tables = [
            t for t in details.tables if t.title in ("Layers", "The peak by kind", "Environment")
        ]
        for table in page.tables:
            table.folded = table.title == "The peak by kind"
    tried = [
        row(
            f"{run.batch_size:,}",
            "fits" if run.fits else "does not fit",
            size(run.needed) if run.fits else "",
        )
        for run in search.runs
    ]
    page.tables.insert(-1, Table("Runs", [">Batch", "Outcome", ">Needed"], tried, folded=True))
    return page
