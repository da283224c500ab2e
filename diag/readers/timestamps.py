"""A log's timestamps, as nvidia-smi writes them or as a spreadsheet leaves them."""

import re
from datetime import datetime
from itertools import pairwise

from diag.errors import InputError

_CLOCK = r"(\d{1,2}):(\d{2})(?::(\d{2}(?:[.,]\d{1,9})?))?\s*([AaPp][Mm])?\s*(?:Z|[+-]\d\d:?\d\d)?"
_DATED = re.compile(rf"(\d{{1,4}})[/.-](\d{{1,2}})[/.-](\d{{1,4}}),?[ T]+{_CLOCK}")
_MINUTES = re.compile(r"(\d{2}):(\d{2}[.,]\d)")  # Excel's own format for a time with a fraction
_TIME_OF_DAY = re.compile(_CLOCK)
_SERIAL = re.compile(r"\d{5}[.,]\d+")  # a spreadsheet's count of days


def looks_like(text: str) -> bool:
    return any(form.fullmatch(text) for form in (_DATED, _MINUTES, _TIME_OF_DAY, _SERIAL))


def elapsed(texts: list[str]) -> list[float]:
    """Seconds since the earliest. Every text must pass `looks_like`."""
    if all(map(_SERIAL.fullmatch, texts)):
        seconds = [_number(text) * 86400 for text in texts]
    elif all(minutes := [_MINUTES.fullmatch(text) for text in texts]):
        seconds = _unwrap([int(m[1]) * 60 + _number(m[2]) for m in minutes if m], 3600)
    elif all(clocks := [_TIME_OF_DAY.fullmatch(text) for text in texts]):
        seconds = _unwrap([_clock(*m.groups()) for m in clocks if m], 86400)
    elif all(dated := [_DATED.fullmatch(text) for text in texts]):
        seconds = _dated([m.groups() for m in dated if m])
    else:
        raise InputError("its timestamps are written in more than one way")
    first = min(seconds)
    if max(seconds) - first > 1e9:
        raise InputError("its timestamps span decades")
    return [round(each - first, 3) for each in seconds]


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def _clock(hour: str, minute: str, second: str | None, half: str | None) -> float:
    hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
    return hours * 3600 + int(minute) * 60 + _number(second or "0")


def _unwrap(values: list[float], period: int) -> list[float]:
    turns, found = 0, values[:1]
    for before, value in pairwise(values):
        turns += value < before - period / 2
        found.append(value + turns * period)
    return found


def _dated(rows: list[tuple[str, ...]]) -> list[float]:
    year_first = len(rows[0][0]) == 4
    readings = []
    for year, month, day in [(0, 1, 2)] if year_first else [(2, 0, 1), (2, 1, 0)]:
        try:
            dates = {
                r[:3]: datetime(int(r[year]) or 2000, int(r[month]), int(r[day])) for r in rows
            }
        except ValueError:
            continue
        seconds = [dates[row[:3]].toordinal() * 86400 + _clock(*row[3:]) for row in rows]
        readings.append([each - seconds[0] for each in seconds])
    if not readings:
        raise InputError("one of its timestamps is not a real date")
    # Day and month may be either way round. A log has no month-long holes, so the shorter is right.
    return min(readings, key=lambda seconds: max(seconds) - min(seconds))
