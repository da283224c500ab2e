"""Finds the loops of a run, and their steps, from how often each call came round."""

from dataclasses import dataclass

from diag.trace import Repeat, Trace

MIN_STEPS = 3
# A step is the most frequent thing that still contains most of the loop's work. That passes over
# an inner loop (a part of the work) and over an epoch or a log line (less frequent).
_MOST = 0.8
_SOME = 0.1


@dataclass(frozen=True)
class Loop:
    steps: int
    marker: Repeat  # a call that is made once per step
    start_s: float
    end_s: float
    work: int
    sites: frozenset[int]  # the calls made while it ran

    @property
    def warm_s(self) -> float:
        """When the first step was over, or as soon after as is known."""
        return self.marker.times_s[min(1, len(self.marker.times_s) - 1)]


def find_loops(trace: Trace) -> list[Loop]:
    """The loops, in the order in which they ran. Nested loops count as one."""
    groups: list[list[Repeat]] = []
    end = -1.0
    for repeat in sorted(trace.repeats, key=lambda each: each.times_s[0]):
        if repeat.visits < MIN_STEPS:
            continue
        if repeat.times_s[0] > end:
            groups.append([])
        groups[-1].append(repeat)
        end = max(end, repeat.last_s)
    loops = (_loop(trace, group) for group in groups)
    return [loop for loop in loops if loop]


def _loop(trace: Trace, group: list[Repeat]) -> Loop | None:
    start, end = group[0].times_s[0], max(each.last_s for each in group)
    work = sum(each.work for each in group)
    # One later call that does about as much again is a backward pass: this was a part of a step.
    later = [each.work for each in trace.repeats if each.visits < MIN_STEPS and each.last_s > end]
    if not work or ("engine" in trace.evidence and max(later, default=0) >= max(work / 2, 2)):
        return None
    covered = 0
    for repeat in sorted(group, key=lambda each: -each.visits):
        covered += repeat.work
        if covered >= _MOST * work:
            break
    # A loop that fetches its first item beforehand visits that call once less.
    once_more = sum(each.work for each in group if each.visits == repeat.visits + 1)
    steps = repeat.visits + (once_more >= _SOME * work)
    marker = next(each for each in group if each.visits == steps)
    during = (r.site for r in trace.repeats if r.times_s[0] <= end and r.last_s >= start)
    return Loop(marker.visits, marker, start, end, work, frozenset(during))
