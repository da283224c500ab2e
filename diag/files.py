"""Reading and writing whole files safely."""

import codecs
import contextlib
import gzip
import os
import shutil
import zlib
from pathlib import Path

from diag.errors import InputError
from diag.units import MIB, size

PathLike = str | os.PathLike[str]

MAX_BYTES = 256 * MIB  # after decompression


def write(path: PathLike, content: str | bytes) -> None:
    """Replace `path` in one step. If anything fails, what was there stays as it was."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    target = Path(path).expanduser()
    if target.exists() and not target.is_file():  # /dev/stdout and the like cannot be replaced
        target.write_bytes(data)
        return
    target = target.resolve()
    draft = target.with_name(f".diag-{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def check_writable(path: PathLike) -> None:
    """Refuse, before any work is done, an output path that cannot work."""
    target = Path(path).expanduser()
    if os.path.isdir(target):
        raise InputError(f"cannot write {os.fspath(path)!r}: it is a folder")
    if not os.path.isdir(target.parent):
        raise InputError(f"cannot write {os.fspath(path)!r}: its folder does not exist")
    if not os.path.exists(target) and not os.access(target.parent, os.W_OK):
        raise InputError(f"cannot write {os.fspath(path)!r}: its folder is read-only")


def read_text(path: PathLike) -> str:
    """A file's text, gzipped or not, in any of the encodings that editors and shells write."""
    with open(Path(path).expanduser(), "rb") as file:
        zipped = file.peek(2)[:2] == b"\x1f\x8b"
        too_large = not zipped and os.fstat(file.fileno()).st_size > MAX_BYTES
        try:
            stream = gzip.GzipFile(fileobj=file) if zipped else file
            data = b"" if too_large else stream.read(MAX_BYTES + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise InputError("the compressed file is cut short or damaged") from None
    if too_large or len(data) > MAX_BYTES:
        raise InputError(f"it holds more than the limit of {size(MAX_BYTES)}")
    text = _decode(data)
    if not text.strip():
        raise InputError("the file is empty")
    return text


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32", errors="replace")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if len(data) >= 4 and (data[0] == data[2] == 0) != (data[1] == data[3] == 0):
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
