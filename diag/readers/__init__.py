"""Files to traces. The kind of a file is told from its content, not from its name."""

import os
import re

from diag import files
from diag import trace as trace_format
from diag.errors import InputError
from diag.readers import mxnet_profiler, nvidia_smi
from diag.trace import Trace

_KINDS = "a .diag file, an MXNet profiler trace or an nvidia-smi CSV log"


def read(path: files.PathLike, columns: str | list[str] | None = None) -> Trace:
    name = os.fspath(path)
    try:
        trace = parse(files.read_text(path), columns)
    except InputError as error:
        raise InputError(f"cannot read {name}: {error}") from None
    if not trace.created:
        trace.title = os.path.basename(name)
    return trace


def parse(text: str, columns: str | list[str] | None = None) -> Trace:
    if "\0" in text[:4096]:
        raise InputError(f"it is binary, not {_KINDS}")
    if not re.match(r'\s*(\{|\[\s*[\[\]{,"\d]|,\s*\{)', text):
        return nvidia_smi.read(text, columns)
    if re.search(r'(?<!\\)"format"\s*:\s*"diag"', text):
        return trace_format.decode(text)
    if '"traceEvents"' in text or '"ph"' in text:
        return mxnet_profiler.read(text)
    if '"arg_nodes"' in text:
        raise InputError("it is an exported model, not a recording: see `diag fit`")
    if '"cell_type"' in text:
        raise InputError("it is a notebook: name it .ipynb and give it to `diag report`")
    raise InputError(f"it is cut short, or it is not {_KINDS}")
