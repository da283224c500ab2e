"""Where time goes: to other lines' work, to Python, or to the waiting itself."""

import statistics
from collections.abc import Iterator

from diag.analysis.finding import CannotCheck, Finding, found, need, need_real_times
from diag.analysis.study import Study, total
from diag.trace import UNTRACED
from diag.units import count, duration

IDLE_SHARE = 0.4  # of the loop's time
IDLE_S = 0.1
IDLE_GAP_S = 0.001  # shorter gaps are the framework's own Python
# It is a problem at either of these: a share of the time, seconds in all, and the mean gap.
IDLE_PROBLEM = ((0.5, 1.0, IDLE_GAP_S), (0.7, 0.15, 0.004))
LOW_UTILISATION = 50.0
MIN_BUSY_SAMPLES = 10

CHATTY_WAITS = 100
CHATTY_S = 0.01
CHATTY_SHARE = 0.5  # of the loop's time
CHATTY_PER_STEP = 8  # with this many in each step, a smaller share is enough
CHATTY_STEP_SHARE = 0.1

WAIT_S = 0.02
WAIT_SHARE = 0.25  # of the run's time
UNFINISHED_S = 0.01


def input_bound(study: Study) -> Iterator[Finding]:
    need_real_times(study)
    if not study.has("operators"):
        yield from _low_utilisation(study)
        return
    loop = study.main_loop
    if loop is None and study.has("engine"):
        raise CannotCheck("no loop of three or more steps ran")
    span = loop.end_s - loop.start_s if loop else study.busy_s
    rows = [
        row
        for row in study.trace.activity
        if row.gaps >= max(3, loop.steps / 4 if loop else 0)
        and row.gap_s >= IDLE_GAP_S * row.gaps
        and (loop is None or study.loop_of(row.site) is loop)
    ]
    idle, gaps = sum(row.gap_s for row in rows), sum(row.gaps for row in rows)
    if idle < max(IDLE_S, IDLE_SHARE * span):
        return
    share = min(idle / max(span, 1e-9), 1)
    serious = any(share >= a and idle >= b and idle >= c * gaps for a, b, c in IDLE_PROBLEM)
    site = max(rows, key=lambda row: row.gap_s).site
    evidence = f"The engine stood idle {count(gaps, 'time')}, for {duration(idle)} in all."
    inside = [
        row
        for row in study.trace.python
        if loop and min(row.last_s, loop.end_s) - max(row.first_s, loop.start_s) >= span / 3
    ]
    slowest = max(inside, key=lambda row: row.idle_s, default=None)
    if slowest and slowest.idle_s >= idle / 4:
        site, cause = slowest.site, study.where(slowest.site)
        evidence += f" Python was on {cause} for {duration(min(slowest.idle_s, idle))} (sampled)."
    else:
        cause = f"the code before {study.where(site)}" if site > UNTRACED else "other code"
    yield found(
        study,
        "input-bound",
        "problem" if serious else "note",
        site,
        f"The engine is idle {share:.0%} of the time, while Python runs {cause}.",
        evidence,
        "Take that work out of the step: do it once before the loop, vectorise it, or move it into "
        f"a `DataLoader` with `num_workers`. At most {duration(idle)} can be gained; a faster "
        "device gains nothing here.",
        saving_s=idle,
    )


def _low_utilisation(study: Study) -> Iterator[Finding]:
    if not study.has("utilisation"):
        raise CannotCheck("neither operators nor utilisation were recorded")
    for name in study.devices:
        values = [s.utilisation for s in study.trace.samples if s.device == name]
        known = [value for value in values if value is not None]
        busy = [index for index, value in enumerate(known) if value]
        if len(busy) < MIN_BUSY_SAMPLES:
            continue
        during = known[busy[0] : busy[-1] + 1]
        if (mean := statistics.fmean(during)) < LOW_UTILISATION:
            yield found(
                study,
                "input-bound",
                "note",
                UNTRACED,
                f"{name} was busy only {mean:.0f}% of the time, so it probably waits for data.",
                f"That is the mean of {len(during):,} samples from its first work to its last; "
                f"{during.count(0):,} of them read 0%. Samples cannot say what it waited for.",
                "Record a few steps with `%%syncprofile` or `diag run` to find the line.",
                name,
            )


def chatty_sync(study: Study) -> Iterator[Finding]:
    need(study, "operators")
    need_real_times(study)
    waits = total(study.trace.activity, lambda row: row.site, lambda row: row.tiny_waits)
    spent = total(study.trace.activity, lambda row: row.site, lambda row: row.tiny_s)
    if not spent:
        return
    site = next(iter(spent))
    loop = study.loop_of(site)
    sites = [each for each in spent if study.loop_of(each) is loop]
    number, seconds = int(sum(waits.get(s, 0) for s in sites)), sum(spent[s] for s in sites)
    share = seconds / max(loop.end_s - loop.start_s if loop else study.busy_s, seconds)
    crowded = loop is not None and waits.get(site, 0) >= CHATTY_PER_STEP * loop.steps
    if number < CHATTY_WAITS or seconds < CHATTY_S:
        return
    if share < (CHATTY_STEP_SHARE if crowded else CHATTY_SHARE):
        return
    yield found(
        study,
        "chatty-sync",
        "problem",
        site,
        f"{study.where(site)} moves values one by one: {number:,} tiny waits take "
        f"{duration(seconds)}.",
        f"Each round trip costs {duration(seconds / number)} and waits for next to no work. "
        f"Together they are {share:.0%} of the time.",
        "Work on the whole array, and copy it once, with one `asnumpy()` or `mx.nd.array` in place "
        "of one per element. Keep a wait in each step, or the queue will grow without bound.",
        saving_s=seconds,
    )


def misattributed_wait(study: Study) -> Iterator[Finding]:
    need(study, "engine")
    need_real_times(study)
    places = study.places
    others = [row for row in study.trace.waits if places[row.cause] != places[row.site]]
    by_site = total(others, lambda row: row.site, lambda row: row.seconds)
    site = next(iter(by_site), UNTRACED)
    blocked = sum(row.blocked_s for row in study.trace.activity if row.site == site)
    if site == UNTRACED or by_site[site] < max(WAIT_S, WAIT_SHARE * study.busy_s, blocked / 2):
        return
    rows = [row for row in others if row.site == site]
    causes = total(rows, lambda row: places[row.cause], lambda row: row.seconds)
    top, own = next(iter(causes)), study.compute.get(places[site])
    parts = (f"{place.label} ({duration(seconds)})" for place, seconds in list(causes.items())[:3])
    yield found(
        study,
        "misattributed-wait",
        "note",
        site,
        f"{study.where(site)} only looks slow: of its {duration(blocked)}, "
        f"{duration(causes[top])} is work launched by {top.label}.",
        f"It waited for {', '.join(parts)}. "
        + (f"Its own operators took {duration(own)}." if own else "It launched no work itself."),
        f"Make {top.label} cheaper. Removing the wait would not save its time: the work still has "
        "to run, and a loop with no wait at all fills memory.",
    )


def unfinished_work(study: Study) -> Iterator[Finding]:
    need(study, "engine")
    need_real_times(study)
    trace = study.trace
    by_site = total(trace.unfinished, lambda row: row.site, lambda row: row.seconds)
    after = trace.total_s - trace.wall_s
    if not trace.queued_at_end or min(after, sum(by_site.values())) < UNFINISHED_S:
        return
    site = next(iter(by_site))
    yield found(
        study,
        "unfinished-work",
        "note",
        site,
        f"The code returned after {duration(trace.wall_s)}, but its work, mostly from "
        f"{study.where(site)}, ran for {duration(after)} more.",
        f"{count(trace.queued_at_end, 'operator')} had not finished. A timer around this code "
        "would miss that time, and the next wait would be blamed for it.",
        "End the code with `mx.nd.waitall()` before you time it. That saves nothing; it makes the "
        "time show where it belongs.",
    )
