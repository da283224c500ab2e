"""Memory that is large rather than growing: activations, the pool's cache, the notebook's own."""

from collections.abc import Iterator

from diag.analysis.finding import Finding, found, need
from diag.analysis.study import Study, total
from diag.trace import EARLIER, UNTRACED, Device
from diag.units import GIB, MIB, size

ACTIVATION_BYTES = 32 * MIB
ACTIVATION_SHARE = 0.5  # of the peak
CARD_SHARE = 0.25  # a peak that matters: this much of the card, or LARGE_PEAK
LARGE_PEAK = GIB
CACHED_BYTES = 8 * MIB
CACHED_SHARE = 0.25  # of what is reserved
NOTEBOOK_BYTES = MIB


def activation_heavy(study: Study) -> Iterator[Finding]:
    need(study, "blocks")
    trace = study.trace
    reuse_off = trace.settings.get("NNVM_EXEC_MATCH_RANGE") == "0"
    eager = {"", *trace.eager_layers}
    executors = {row.name for row in trace.shapes if row.style == "executor" and reuse_off}
    styles = {row.style for row in trace.shapes}
    if styles & {"graph", "executor"} and not trace.eager_layers and not executors:
        return
    for device in trace.devices:
        # What a loop piles up, in its queue or in a list, is another rule's matter.
        rows = [
            row
            for row in study.holdings(device.name)
            if row.kind == "activations"
            and ((row.layer in eager and row.site != EARLIER) or executors)
            and not (
                (loop := study.loop_of(row.site))
                and row.at_peak_bytes * loop.steps > 3.5 * row.allocated_bytes
            )
        ]
        at_failure = sum(row.at_failure_bytes for row in rows)
        unplanned = max(sum(row.at_peak_bytes for row in rows), at_failure)
        peak = device.peak_bytes or 0
        if unplanned < max(ACTIVATION_BYTES, ACTIVATION_SHARE * peak):
            continue
        forward = [row for row in rows if row.layer and row.at_peak_bytes] or rows
        site = next(iter(total(forward, lambda row: row.site, lambda row: row.at_peak_bytes)))
        layers = total(rows, lambda row: row.layer, lambda row: row.at_peak_bytes * bool(row.layer))
        evidence = f"Activations are {size(unplanned)} of the {size(peak)} peak"
        if len(layers) > 1:
            top = (f"{name} ({size(amount)})" for name, amount in list(layers.items())[:3])
            evidence += f", most of all in {', '.join(top)}"
        failed = trace.failure is not None and trace.failure.device == device.name
        large = peak >= min(LARGE_PEAK, CARD_SHARE * (device.capacity_bytes or 4 * LARGE_PEAK))
        yield found(
            study,
            "activation-heavy",
            "problem" if failed or large else "note",
            site,
            f"Activations from {study.where(site)} make {unplanned / max(peak, 1):.0%} of the "
            f"{size(peak)} peak on {device.name}, and no memory plan reuses them.",
            f"{evidence}. Without a plan every operator's output gets a buffer of its own.",
            _plan(study, device, bool(executors)),
            device.name,
        )


def _plan(study: Study, device: Device, reuse_off: bool) -> str:
    if reuse_off:
        return "Unset `NNVM_EXEC_MATCH_RANGE`, whose value 0 switches reuse off, and bind again."
    accumulate = "use a smaller batch, which shrinks activations in proportion"
    if any("backward" in row.operator for row in study.trace.work):
        accumulate += ", and accumulate gradients over several (`grad_req='add'`)"
    if not device.is_gpu and study.trace.settings.get("MXNET_MKLDNN_ENABLED") != "0":
        return (
            f"On this CPU, {accumulate}. Hybridizing saves memory on a GPU but can cost it under "
            "oneDNN."
        )
    models = [row.name for row in study.trace.shapes if row.style == "eager"]
    name = study.trace.variables.get(models[0], "net") if models else "net"
    return (
        f"Call `{name}.hybridize()` before the loop, so that MXNet plans and reuses the buffers; "
        f"the model has to be a HybridBlock. Or {accumulate}."
    )


def pool_cached(study: Study) -> Iterator[Finding]:
    need(study, "blocks")
    for device in study.trace.devices:
        cached, reserved = device.cached_end_bytes or 0, device.reserved_end_bytes or 0
        untouched = device.name not in study.active and device.end_bytes == device.start_bytes
        if (untouched and study.active) or study.trace.failure:  # that is not the question
            continue
        if cached < max(CACHED_BYTES, CACHED_SHARE * reserved):
            continue
        rows = [row for row in study.holdings(device.name) if row.site > UNTRACED]
        freed = total(rows, lambda r: r.site, lambda r: max(r.at_peak_bytes - r.end_bytes, 0))
        yield found(
            study,
            "pool-cached",
            "note",
            next(iter(freed), UNTRACED),
            f"{device.name} still shows {size(reserved)} in use, but {size(cached)} of that is "
            "freed memory that the pool keeps for reuse; it is no leak.",
            f"Arrays peaked at {size(device.peak_bytes)} and end at {size(device.end_bytes)}. The "
            "pool gives memory back only when the card runs short.",
            "Nothing, unless another process needs the card. Then call "
            f"`mx.nd.waitall(); mx.{device.name}.empty_cache()`. Keep the wait: emptying the cache "
            "while operators run is not safe.",
            device.name,
            cached,
        )


def notebook_holds_memory(study: Study) -> Iterator[Finding]:
    need(study, "holders")
    rows = [row for row in study.trace.holders if row.how in ("output", "traceback")]
    held = sum(row.held_bytes for row in rows)
    if held < NOTEBOOK_BYTES:
        return
    by_name = total(rows, lambda row: row.name, lambda row: row.held_bytes)
    names = [name if " " in name else f"`{name}`" for name in by_name]
    amounts = (f"{name} ({size(amount)})" for name, amount in zip(names[:4], by_name.values()))
    top = max(rows, key=lambda row: row.held_bytes)
    yield found(
        study,
        "notebook-holds-memory",
        "problem",
        top.site,
        f"The notebook itself keeps {size(held)} alive on {top.device}, through {names[0]}.",
        f"No variable of yours refers to these arrays, only {', '.join(amounts)}.",
        "Run `diag.release()`, which clears the output history and the last traceback. End a cell "
        "with `;` to keep its value out of the history.",
        top.device,
        held,
    )
