"""Loads the native tracer, and keeps its ledger of MXNet's storage running while it is wanted."""

import atexit
import ctypes
import functools
import gc
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_int32, c_int64, c_uint64, c_void_p
from types import FrameType
from typing import Any, get_args

import msgspec

from diag.probes.base import Unavailable
from diag.probes.imports import ImportWatch
from diag.probes.mxnet import build
from diag.probes.sites import top_frames
from diag.trace import Kind

KINDS = {kind: number for number, kind in enumerate(get_args(Kind))}


class ArrayInfo(ctypes.Structure):
    """As in native/api.cc."""

    _fields_ = (
        ("address", c_uint64),
        *((name, c_int64) for name in ("block_bytes", "elements")),
        *((name, c_int32) for name in ("site", "device_type", "device_id", "dtype", "has_graph")),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "watch": (c_char_p, c_void_p),
    "unwatch": (None,),
    "prepare": (c_char_p,),
    "call_hook": (c_void_p, c_void_p, c_int),
    "adopt": (None, c_void_p),
    "start": (c_int, c_char_p, c_void_p),
    "close": (None, c_int),
    "settled": (c_int, c_int),
    "stop": (c_char_p, c_int, c_int64),
    "status": (c_char_p,),
    "chain": (c_char_p, c_int),
    "self_tuning": (c_char_p,),
    "enter": (c_int, c_int, c_char_p, c_char_p, c_void_p),
    "leave": (None, c_int),
    "label": (None, c_void_p, c_int, c_char_p),
    "describe": (None, c_int, c_void_p, ctypes.POINTER(ArrayInfo)),
    "push_test": (c_int, c_char_p),
}


@functools.cache
def native() -> ctypes.PyDLL:
    """The library. Its functions keep the GIL, so calling one never lets another thread in."""
    spec = importlib.util.find_spec("diag.probes.mxnet._tracer")
    if spec is None or spec.origin is None:
        raise Unavailable(
            "the tracer is not compiled in this copy of diag (that needs g++, Python's headers "
            "and Python 3.10 or 3.11 at install, and `pip install -e` to run from a checkout)"
        )
    try:
        library = ctypes.PyDLL(spec.origin)
    except OSError as error:
        raise Unavailable(f"the tracer does not load ({error})") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"diag_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def parse(reply: bytes) -> Any:
    return msgspec.json.decode(reply.decode(errors="replace"))


def check(reason: bytes | None) -> None:
    if reason:
        raise Unavailable(f"MXNet cannot be traced, because {reason.decode()}")


def array_type() -> type:
    base: type = sys.modules["mxnet"].ndarray._internal.NDArrayBase
    return base


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from _family(child)


def _existing_arrays() -> list[Any]:
    base = array_type()
    kinds = tuple(_family(base))
    # An array whose __del__ is running in another thread can be found, but its handle is gone.
    for _ in range(200):
        if not any(map(_is_finalising, top_frames().values())):
            return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), base)]
        time.sleep(0.0005)
    return []


def _is_finalising(frame: FrameType) -> bool:
    codes = (each.f_code for each in (frame, frame.f_back) if each)
    return any(code.co_name == "__del__" and "mxnet" in code.co_filename for code in codes)


class _Ledger:
    """Counts its users: the extension, the virtual GPU, monitors and recordings."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.users = 0
        self.running = False
        self.late = False  # arrays existed before it started
        self._import_watch: ImportWatch | None = None

    def acquire(self) -> None:
        """Count storage from now on, or from MXNet's import. It never raises."""
        with self.lock:
            self.users += 1
            if "mxnet" in sys.modules:
                self._try_start()
            elif self._import_watch is None:
                self._import_watch = ImportWatch(["mxnet"], lambda _: self._try_start())

    def release(self) -> None:
        with self.lock:
            self.users = max(self.users - 1, 0)
            if self.users == 0:
                self.stop()

    def _try_start(self) -> None:
        try:
            self.start()
        except Exception:  # a recording tries again, and then reports the reason
            return

    def start(self) -> None:
        with self.lock:
            self._cancel_import_watch()
            if self.running:
                return
            mxnet = sys.modules["mxnet"]
            build.identify(mxnet)
            check(native().diag_watch(mxnet.base._LIB._handle))
            self.running = True
            found = _existing_arrays()
            self.late = bool(found)
            for array in found:
                native().diag_adopt(getattr(array, "handle", None))

    def stop(self) -> None:
        self._cancel_import_watch()
        if self.running:
            self.running = False
            native().diag_unwatch()

    def _cancel_import_watch(self) -> None:
        if self._import_watch:
            self._import_watch.cancel()
            self._import_watch = None

    def forked(self) -> None:
        self.lock = threading.RLock()
        self.users = 0
        self.stop()


ledger = _Ledger()
atexit.register(ledger.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ledger.forked)
