"""Input shapes keep changing, and a pool, a cache, a tuner or an executor pays for each."""

import math
from collections.abc import Iterator

from diag.analysis.finding import Finding, Severity, found, need, need_loop
from diag.analysis.shapes import MIN_SHAPES, Series, series
from diag.analysis.study import Study, total
from diag.trace import Device
from diag.units import MIB, count, duration, size

POOL_BYTES = 16 * MIB
POOL_RATIO = {"Naive": 2.0, "Round": 3.0}  # Round's few sizes bound its cache
HOST_BYTES = 24 * MIB
NEW_SHAPE_COST = 1.5
NEW_SHAPE_SHARE = 0.2  # of the run's time
NEW_SHAPE_S = 0.1
REGROWTHS = 2
REGROWTH_BYTES = MIB
REGROWTH_SHARE = 0.1  # of the peak


def _churning(study: Study) -> list[Series]:
    need(study, "shapes")
    need_loop(study)
    return [each for each in series(study) if each.churns]


def _describe(study: Study, calls: Series) -> str:
    text = (
        f"{study.where(calls.site)} saw {len(calls.rows)} shapes in {count(calls.calls, 'call')}."
    )
    if study.times_are_real and calls.first_s and calls.repeat_s:
        text += (
            f" A first call cost {duration(calls.first_s)}, a repeat {duration(calls.repeat_s)}."
        )
    return text


def _pad(calls: Series | None) -> str:
    buckets = calls.buckets if calls else None
    if buckets is None:
        return "Pad the inputs to a few fixed sizes."
    axes = " and ".join(map(str, buckets.axes))
    return (
        f"Pad {'axes' if len(buckets.axes) > 1 else 'axis'} {axes} of the input up to a multiple "
        f"of `{buckets.multiple}`, or to the largest size if that is less: that leaves "
        f"{count(len(buckets.shapes), 'shape')} and adds {buckets.padding:.0%} padding."
    )


def shape_churn(study: Study) -> Iterator[Finding]:
    churning = _churning(study)
    for device in study.trace.devices:
        ran = {row.site for row in study.trace.work if row.device == device.name}
        callers = {study.caller(site) for site in ran}
        calls = next((each for each in churning if study.caller(each.site) in callers), None)
        if device.is_gpu:
            yield from _pool_churn(study, device, calls)
        elif calls and device is study.main_device:
            yield from _cache_churn(study, device, calls)


def _pool_churn(study: Study, device: Device, calls: Series | None) -> Iterator[Finding]:
    reserved = (device.reserved_peak_bytes or 0) - (device.reserved_start_bytes or 0)
    needed = (device.needed_bytes or 0) - (device.start_bytes or 0)
    if reserved - needed < POOL_BYTES or reserved < POOL_RATIO.get(device.pool, math.inf) * needed:
        return
    rows = [row for row in study.trace.activity if row.device == device.name]
    growers = total(rows, lambda row: row.site, lambda row: row.pool_bytes)
    if calls:
        site, evidence = calls.site, _describe(study, calls)
    else:  # no model is involved, so the sizes of the requests have to tell
        site = next(iter(growers), 0)
        growth = next(
            (g for g in study.trace.growth if (g.site, g.device) == (site, device.name)), None
        )
        if not growth or not study.loop_of(site) or any(s.site == site for s in study.trace.shapes):
            return
        if sum(growth.new_sizes[len(growth.new_sizes) // 4 :]) < MIN_SHAPES:
            return
        evidence = f"{study.where(site)} asked for {sum(growth.new_sizes)} different sizes."
    evidence += (
        f" The {device.pool} pool reuses a block only for the same rounded size, so it reserved "
        f"{size(device.reserved_peak_bytes)} for a live peak of {size(device.peak_bytes)}."
    )
    fix, saving = _pad(calls), float(reserved - needed)
    rounded = device.predicted.get("Round", math.inf)
    if rounded < 0.8 * (device.reserved_peak_bytes or 0):
        saving = (device.reserved_peak_bytes or 0) - rounded
        fix += (
            f" Or start a fresh process with `MXNET_GPU_MEM_POOL_TYPE=Round`: this run would have "
            f"reserved {size(rounded)}, which is {size(saving)} less."
        )
    summary = (
        f"Changing shapes on {study.where(site)} grew the pool of {device.name} to "
        f"{size(device.reserved_peak_bytes)}, though arrays need only {size(device.peak_bytes)}."
    )
    severity: Severity = "note" if device.pool == "Round" else "problem"
    yield found(study, "shape-churn", severity, site, summary, evidence, fix, device.name, saving)


def _cache_churn(study: Study, device: Device, calls: Series) -> Iterator[Finding]:
    since = calls.late[0].seen_s
    before = [each.used_bytes or 0 for each in study.resident if each.time_s <= since]
    arrays = (device.peak_bytes or 0) - (study.live_at(device.name, since) or 0)
    cache = (study.resident[-1].used_bytes or 0) - before[-1] - arrays if before else 0
    first, repeat = calls.first_s or 0, calls.repeat_s or math.inf
    lost = (first - repeat) * len(calls.late)
    slow = first >= NEW_SHAPE_COST * repeat and lost >= max(
        NEW_SHAPE_S, NEW_SHAPE_SHARE * study.busy_s
    )
    if cache < HOST_BYTES and not slow:
        return
    evidence, where = _describe(study, calls), study.where(calls.site)
    if cache >= HOST_BYTES:
        summary = (
            f"Changing shapes on {where} grew host memory by {size(cache)} outside the arrays."
        )
        evidence += (
            f" Resident memory (sampled) rose {size(cache)} more than the arrays did: the CPU back "
            "end keeps a plan and buffers for each shape."
        )
    else:
        summary = f"Changing shapes on {where} cost {duration(lost)}: each is planned anew."
    yield found(
        study,
        "shape-churn",
        "problem",
        calls.site,
        summary,
        evidence,
        _pad(calls),
        device.name,
        saving_s=lost if slow else None,
    )


def autotune_churn(study: Study) -> Iterator[Finding]:
    tuned = [
        each for each in _churning(study) if sum(r.tunings > 0 for r in each.late) >= MIN_SHAPES - 1
    ]
    if not tuned:
        return
    calls = tuned[0]
    rows = [row for row in study.trace.activity if row.tunings]
    tunings, spent = sum(row.tunings for row in rows), sum(row.tuning_s for row in rows)
    evidence = f"{_describe(study, calls)} Every new one is timed with each algorithm"
    evidence += f", which took {duration(spent)}." if study.times_are_real else "."
    own = study.trace.self_tuning
    switch = "`MXNET_CUDNN_AUTOTUNE_DEFAULT=0`"
    if own or study.trace.settings.get("MXNET_CUDNN_AUTOTUNE_DEFAULT") == "0":
        which = ", ".join(own[:3]) + (" and the others" if len(own) > 3 else "")
        fix = (
            f"Give {which or 'the convolutions'} `cudnn_tune='off'`: an operator's own setting "
            f"overrides {switch}."
        )
    else:
        fix = f"Set {switch} in the environment; each shape then takes cuDNN's first guess."
    yield found(
        study,
        "autotune-churn",
        "problem",
        calls.site,
        f"cuDNN tunes again for each new shape on {study.where(calls.site)}: {tunings:,} searches.",
        evidence,
        f"{fix} To keep tuning instead, p{_pad(calls)[1:]}",
        rows[0].device if rows else None,
        saving_s=spent if study.times_are_real else None,
    )


def executor_regrowth(study: Study) -> Iterator[Finding]:
    need(study, "shapes")
    device = study.main_device
    for calls in series(study):
        if calls.rows[0].style != "executor" or device is None:
            continue
        records = [calls.rows[0]]
        for row in calls.late:
            if math.prod(row.shape) > math.prod(records[-1].shape):
                records.append(row)
        grown = (device.peak_bytes or 0) - (device.start_bytes or 0)
        outgrown = sum(row.allocated_bytes for row in records[:-1])
        regrowths = sum(row.allocated_bytes > 0 for row in records[1:])
        if regrowths < REGROWTHS or outgrown < max(REGROWTH_BYTES, REGROWTH_SHARE * grown):
            continue
        # A new executor for every input keeps nothing, and allocates for small ones too.
        smaller = [row.allocated_bytes for row in calls.late if row not in records]
        if grown < outgrown / 2 or min(smaller, default=0) > records[0].allocated_bytes / 4:
            continue
        largest = tuple(max(sizes) for sizes in zip(*(row.shape for row in calls.rows)))
        yield found(
            study,
            "executor-regrowth",
            "problem",
            calls.site,
            f"The Module on {study.where(calls.site)} allocates again for each larger input, "
            f"which took {device.name} to {size(device.peak_bytes)}.",
            f"Of {len(calls.rows)} shapes, {regrowths} were larger than any before, from "
            f"{tuple(records[0].shape)} to {tuple(records[-1].shape)}. Each got new buffers, and "
            "the outgrown ones were kept.",
            f"Bind the largest shape once, before the loop: give `bind` the shape `{largest}`. "
            "Smaller inputs then share its buffers.",
            device.name,
        )
        return
