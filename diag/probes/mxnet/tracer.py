"""Loads the native tracer, and keeps its ledger of MXNet's storage running while it is wanted."""

import atexit
import ctypes
import functools
import gc
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_int32, c_int64, c_uint64, c_void_p
from typing import Any, get_args

import msgspec

from diag.probes.base import Unavailable
from diag.probes.imports import ImportWatch
from diag.probes.mxnet import build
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
            "the tracer was not compiled when diag was installed "
            "(it needs g++, Python's headers and Python 3.10 or 3.11)"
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
            base = array_type()
            found = [
                each for each in gc.get_referrers(*_family(base)) if issubclass(type(each), base)
            ]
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
