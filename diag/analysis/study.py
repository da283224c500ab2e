"""A trace, with the facts that several tables and rules need."""

import ntpath
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from diag.analysis.steps import Loop, find_loops
from diag.trace import EARLIER, HOST, UNTRACED, Device, Holding, Level, Sample, Trace

R = TypeVar("R")
K = TypeVar("K", bound=Hashable)


def total(rows: Iterable[R], key: Callable[[R], K], value: Callable[[R], float]) -> dict[K, float]:
    """Sums by key, largest first, without the zeros."""
    sums: dict[K, float] = defaultdict(int)
    for row in rows:
        sums[key(row)] += value(row)
    return dict(sorted(((k, v) for k, v in sums.items() if v), key=lambda item: -item[1]))


@dataclass(frozen=True)
class Place:
    """A line of source. The two sites that are not lines have no file, and line 0."""

    file: str
    line: int
    source: str
    label: str  # "line 4", or "model.py line 12"


class Study:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.devices = {device.name: device for device in trace.devices}

    def has(self, evidence: str) -> bool:
        return evidence in self.trace.evidence

    def at(self, file: str, line: int) -> Place:
        source = self.trace.sources.get(file, {}).get(line, "").strip()
        name = "" if file == self.trace.main_file else f"{ntpath.basename(file)} "
        return Place(file, line, source, f"{name}line {line}")

    @cached_property
    def places(self) -> list[Place]:
        """By site."""
        found = [self.at(site.file, site.line) for site in self.trace.sites]
        found[EARLIER] = Place("", 0, "(before the recording)", "earlier code")
        found[UNTRACED] = Place("", 0, "(no user line)", "the framework")
        return found

    def caller(self, site: int) -> Place:
        """The line of the recorded code that is, or led to, `site`."""
        found = self.trace.sites[site]
        return self.at(found.via_file, found.via_line) if found.via_file else self.places[site]

    def where(self, site: int) -> str:
        place, caller = self.places[site], self.caller(site)
        return place.label if caller == place else f"{place.label} (from {caller.label})"

    @cached_property
    def main_device(self) -> Device | None:
        """The GPU that grew most, or else the device that did."""

        def weight(device: Device) -> tuple[bool, bool, int]:
            peak = device.peak_bytes or 0
            return device.name in self.active, device.is_gpu, peak

        return max(self.trace.devices, key=weight, default=None)

    @cached_property
    def active(self) -> set[str]:
        """The devices on which something happened."""
        grew = {d.name for d in self.trace.devices if (d.peak_bytes or 0) > (d.start_bytes or 0)}
        allocated = {row.device for row in self.trace.holdings if row.allocated_bytes}
        return grew | allocated | {row.device for row in self.trace.work}

    @property
    def busy_s(self) -> float:
        """The run's time, less what it took to import the framework."""
        return max(self.trace.total_s - self.trace.attached_s, 0)

    @cached_property
    def times_are_real(self) -> bool:
        return not any(self.devices[name].virtual for name in self.active)

    def holdings(self, device: str) -> list[Holding]:
        return [row for row in self.trace.holdings if row.device == device]

    def levels(self, device: str) -> list[Level]:
        return sorted((r for r in self.trace.levels if r.device == device), key=lambda r: r.time_s)

    def live_at(self, device: str, time_s: float) -> int | None:
        before = [row.live_bytes for row in self.levels(device) if row.time_s <= time_s]
        return before[-1] if before else self.devices[device].start_bytes

    @cached_property
    def resident(self) -> list[Sample]:
        return [sample for sample in self.trace.samples if sample.device == HOST]

    @cached_property
    def queue_peak(self) -> int:
        """The deepest that any device's queue was."""
        return max((level.queue_depth or 0 for level in self.trace.levels), default=0)

    @cached_property
    def compute(self) -> dict[Place, float]:
        return total(self.trace.work, lambda row: self.places[row.site], lambda row: row.compute_s)

    @cached_property
    def loops(self) -> list[Loop]:
        return find_loops(self.trace)

    @cached_property
    def main_loop(self) -> Loop | None:
        return max(self.loops, key=lambda loop: loop.work, default=None)

    @cached_property
    def _loop_index(self) -> dict[int | Place, Loop]:
        index: dict[int | Place, Loop] = {}
        for loop in sorted(self.loops, key=lambda each: each.work):
            for site in loop.sites:
                index[site] = index[self.caller(site)] = loop
        return index

    def loop_of(self, site: int) -> Loop | None:
        """A layer's own lines belong to the loop of the line that called the model."""
        index = self._loop_index
        return None if site <= UNTRACED else index.get(site) or index.get(self.caller(site))
