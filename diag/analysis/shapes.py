"""How input shapes varied, what a new one cost, and which buckets would tame them."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from diag.analysis.study import Study
from diag.trace import Shape

# Shapes churn when there are this many, and new ones are not a small share of the calls.
MIN_SHAPES = 6
MIN_NEW_SHARE = 0.25
MANY_SHAPES = 24


@dataclass(frozen=True)
class Buckets:
    axes: list[int]
    multiple: int
    shapes: list[tuple[int, ...]]
    padding: float  # extra elements, as a share of the real ones


@dataclass
class Series:
    """One line's calls of one model or operator, in the order in which their shapes came."""

    rows: list[Shape]
    late: list[Shape]  # first seen after the loop's first step

    @property
    def site(self) -> int:
        return self.rows[0].site

    @property
    def calls(self) -> int:
        return sum(row.calls for row in self.rows)

    @property
    def churns(self) -> bool:
        new = len(self.late) + 1
        first_step = len(self.rows) - len(self.late)  # a line may serve several layers
        many = new >= MANY_SHAPES * first_step
        return new >= MIN_SHAPES and (new >= MIN_NEW_SHARE * self.calls or many)

    @property
    def first_s(self) -> float | None:
        """The mean cost of a shape's first call, over the shapes that also have a repeat."""
        rows = self._repeated or self.late
        return sum(row.first_s for row in rows) / len(rows) if rows else None

    @property
    def repeat_s(self) -> float | None:
        rows = self._repeated
        return sum(row.repeat_s / (row.calls - 1) for row in rows) / len(rows) if rows else None

    @property
    def _repeated(self) -> list[Shape]:
        # The very first call also pays for starting up, so it counts only if it is alone.
        return [row for row in self.late or self.rows if row.calls > 1]

    @cached_property
    def buckets(self) -> Buckets | None:
        """The finest rounding of the varying axes that leaves few enough shapes."""
        shapes = [row.shape for row in self.rows]
        if len({len(shape) for shape in shapes}) != 1:
            return None
        axes = [axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1]
        real = sum(math.prod(row.shape) * row.calls for row in self.rows)
        if not axes or not real:
            return None
        tops = [max(sizes) for sizes in zip(*shapes)]
        multiple = 1
        while True:
            multiple *= 2
            padded = [
                tuple(
                    min(-(-size // multiple) * multiple, tops[axis]) if axis in axes else size
                    for axis, size in enumerate(shape)
                )
                for shape in shapes
            ]
            if len(set(padded)) <= max(4, min(12, self.calls // 5)):
                elements = sum(math.prod(p) * row.calls for p, row in zip(padded, self.rows))
                return Buckets(axes, multiple, sorted(set(padded)), elements / real - 1)


def series(study: Study) -> list[Series]:
    """Those with the most shapes first."""
    groups: dict[tuple[int, str, str], list[Shape]] = defaultdict(list)
    for row in sorted(study.trace.shapes, key=lambda each: each.seen_s):
        groups[row.site, row.name, row.style].append(row)
    found = []
    for rows in groups.values():
        loop = study.loop_of(rows[0].site)
        if rows[0].style != "operator":  # a model is one call, so every further shape is new
            late = rows[1:]
        else:
            late = [row for row in rows[1:] if loop and row.seen_s >= loop.warm_s]
        found.append(Series(rows, late))
    return sorted(found, key=lambda each: (-len(each.late), each.rows[0].seen_s))
