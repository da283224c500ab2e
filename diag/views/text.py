"""A page as plain text, for terminals and for notebooks' text/plain."""

import re
import textwrap

from diag.views.page import Page, Table

_WIDTH = 100
_SOURCE_WIDTH = 56
_BARS = "▁▂▃▄▅▆▇█"
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str) -> str:
    """Without the control characters by which a name could drive the terminal."""
    return _CONTROL.sub("?", text.expandtabs(4))


def head(page: Page) -> str:
    parts = [page.verdict]
    if page.figures:
        parts.append(" | ".join(f"{name}: {value}" for name, value in page.figures))
    parts += page.caveats
    for card in page.cards:
        finding = card.finding
        where = f", {card.label}: {finding.source}" if card.label else ""
        parts.append(f"\n[{finding.severity}] {finding.id}{where}")
        summary = "" if finding.summary == page.verdict else f"{finding.summary} "
        parts += [_wrap(summary + finding.evidence), _wrap(f"Fix: {finding.fix}")]
    return plain("\n".join(parts))


def body(page: Page) -> str:
    parts = []
    if page.sparklines:
        width = max(len(label) for label, _, _ in page.sparklines)
        parts.append(
            "\n".join(
                f"{name:{width}} {_spark(values)} {top}" for name, values, top in page.sparklines
            )
        )
    parts += [_table(table) for table in page.tables if not (table.folded or table.report_only)]
    return plain("\n\n".join(parts))


def render(page: Page) -> str:
    return f"{head(page)}\n\n{body(page)}".rstrip()


def _wrap(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )


def _spark(values: list[float]) -> str:
    top = max(values) or 1
    return "".join(_BARS[round(value / top * (len(_BARS) - 1))] for value in values)


def _table(table: Table) -> str:
    def shorten(text: str, is_code: bool) -> str:
        text = plain(text).replace("\n", " ")
        return f"{text[: _SOURCE_WIDTH - 1]}…" if is_code and len(text) > _SOURCE_WIDTH else text

    grid = [[header.removeprefix(">") for header in table.headers]]
    grid += [
        [shorten(cell.text, cell.code and table.clip) for cell in row.cells] for row in table.rows
    ]
    widths = [max(map(len, column)) for column in zip(*grid)]
    lines = [table.title]
    for mark, texts in zip(["", *(row.mark for row in table.rows)], grid):
        if not any(texts):
            continue
        cells = (
            text.rjust(width) if header.startswith(">") else text.ljust(width)
            for text, width, header in zip(texts, widths, table.headers)
        )
        lines.append(f"{'>' if mark else ' '} {'  '.join(cells)}".rstrip())
    return "\n".join([*lines, _wrap(table.note)]).rstrip()
