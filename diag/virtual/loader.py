"""Loads the stand-in libraries, and marks the traces that were recorded on them."""

import ctypes
import importlib.util
import os
import re
from ctypes import c_char, c_int, c_size_t
from typing import get_args

from diag.errors import DiagError
from diag.trace import Trace
from diag.units import size
from diag.virtual.cards import MAX_COUNT, VirtualGpu, Workspace

DRIVER = "libcuda.so.1"
NVML = "libnvidia-ml.so.1"
# What mxnet-cu112 links to, besides the driver.
RUNTIME = (
    "libcublas.so.11",
    "libcudart.so.11.0",
    "libcudnn.so.8",
    "libcufft.so.10",
    "libcurand.so.10",
    "libcusolver.so.11",
    "libnccl.so.2",
    "libnvToolsExt.so.1",
    "libnvrtc.so.11.2",
)
_ESTIMATES = ("cuDNN's convolution workspace", "cuDNN's RNN buffers", "cuDNN's dropout state")
# Operators whose output size depends on values, which a virtual GPU does not compute.
_VALUE_SIZED = re.compile(r"boolean_mask|unique|nonzero|cast_storage|sparse|bincount|npi_delete")

active: VirtualGpu | None = None
_core: ctypes.CDLL | None = None


class _Machine(ctypes.Structure):
    """As in native/card.h."""

    _fields_ = (
        ("capacity", c_size_t),
        ("context", c_size_t),
        ("count", c_int),
        ("visible_count", c_int),
        ("visible", c_int * MAX_COUNT),
        ("major", c_int),
        ("minor", c_int),
        ("workspace", c_int),
        ("name", c_char * 96),
    )


def _open(name: str) -> ctypes.CDLL:
    spec = importlib.util.find_spec(f"diag.virtual._{name.split('.')[0].replace('-', '_')}")
    if spec is None or spec.origin is None:
        raise DiagError(
            "the virtual GPU is not compiled in this copy of diag. It needs Linux x86-64 and gcc: "
            "install gcc, then diag again (with `pip install -e` to run from a checkout)"
        )
    return ctypes.CDLL(spec.origin)


def is_loaded(soname: str) -> bool:
    try:
        ctypes.CDLL(soname, mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except (OSError, AttributeError):
        return False
    return True


def _visible(count: int) -> list[int]:
    """CUDA_VISIBLE_DEVICES, unless it was meant for other cards and would hide them all."""
    uuids = [f"GPU-d1a900{card:02x}-0000-0000-0000-000000000000" for card in range(count)]
    cards: list[int] = []
    for entry in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")):
        named = [i for i in range(count) if entry == str(i) or uuids[i].startswith(entry or "?")]
        if len(named) != 1 or named[0] in cards:
            break
        cards += named
    return cards or list(range(count))


def stand_in(gpu: VirtualGpu, sonames: tuple[str, ...]) -> ctypes.CDLL:
    """Load stand-ins under these names. The loader then uses them for whoever asks next."""
    core = _open("core")
    visible = _visible(gpu.count)
    machine = _Machine(gpu.capacity_bytes, gpu.context_bytes, gpu.count, len(visible))
    machine.visible[: len(visible)] = visible
    machine.major, machine.minor = gpu.capability
    machine.workspace = get_args(Workspace).index(gpu.workspace)
    machine.name = card_name(gpu).encode()
    core.diag_configure(ctypes.byref(machine))
    for soname in sonames:
        _open(soname)
    return core


def load(gpu: VirtualGpu) -> ctypes.CDLL:
    global active, _core
    _core = stand_in(gpu, (*RUNTIME, DRIVER, NVML))
    active = gpu
    return _core


def card_name(gpu: VirtualGpu) -> str:
    return f"virtual {gpu.name or size(gpu.capacity_bytes) + ' GPU'}"


def estimates() -> list[int]:
    """How many sizes of each kind have been estimated so far."""
    return [_core.diag_estimates(kind) if _core else 0 for kind in range(len(_ESTIMATES))]


def mark(trace: Trace, estimates_before: list[int]) -> None:
    """Say in `trace` that its GPUs are virtual, and which of their sizes are not exact."""
    if active is None:
        return
    trace.environment["GPU"] = (
        f"{active.count} x {card_name(active)}, {size(active.context_bytes)} allowed for the "
        f"context, workspace: {active.workspace}"
    )
    gpus = [device for device in trace.devices if device.is_gpu]
    if not gpus:
        return
    names = {device.name for device in gpus} & {row.device for row in trace.work}
    now = estimates()
    guessed = [what for what, old, new in zip(_ESTIMATES, estimates_before, now) if new > old]
    if not guessed and any(
        row.kind == "workspace" and row.at_peak_bytes
        for row in trace.holdings
        if row.device in names
    ):
        guessed = [what for what, total in zip(_ESTIMATES, now) if total]
    if guessed:
        trace.notes.append(f"Estimated, not measured: {', '.join(guessed)}.")
    blind = {
        w.operator for w in trace.work if w.device in names and _VALUE_SIZED.search(w.operator)
    }
    if blind:
        trace.notes.append(
            f"Sizes after {', '.join(sorted(blind))} are wrong here: they depend on values, "
            "which a virtual GPU does not compute."
        )
    for device in gpus:
        device.virtual, device.card = True, card_name(active)
        if device.basis == "exact" and (guessed or blind):
            device.basis = "estimated"
