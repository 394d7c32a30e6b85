"""Files, on a local disk or in a bucket. A location is a path or a URL, as a string."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from stat import S_ISDIR, S_ISREG
from typing import Any, BinaryIO, NamedTuple, Protocol

from tb_layerlens.errors import LayerLensError

PathLike = str | os.PathLike[str]

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class Entry(NamedTuple):
    name: str
    is_folder: bool
    size: int
    stamp: object
    """Changes when the file does."""


class Reader(Protocol):
    size: int

    def read_at(self, offset: int, size: int) -> bytes: ...


def locate(path: PathLike) -> str:
    """A URL as it is; a path made absolute, so that a later `chdir` does not move it."""
    text = os.fspath(path)
    if is_remote(text):
        return text.rstrip("/")
    return os.path.abspath(os.path.expanduser(text.removeprefix("file://")))


def is_remote(location: str) -> bool:
    scheme, found, _ = location.partition("://")
    return bool(found) and scheme.isalnum() and scheme != "file"


def join(location: str, *names: str) -> str:
    if is_remote(location):
        return "/".join([location, *names])
    return os.path.join(location, *(part for name in names for part in name.split("/")))


def parent(location: str) -> str:
    return location.rpartition("/")[0] if is_remote(location) else os.path.dirname(location)


def base_name(location: str) -> str:
    return location.rpartition("/")[2] if is_remote(location) else os.path.basename(location)


def stat(location: str) -> Entry | None:
    """The file or folder at `location`; None if there is none."""
    try:
        if not is_remote(location):
            return _local_entry(base_name(location), os.stat(location))
        filesystem, path = _remote(location)
        filesystem.invalidate_cache(path)
        return _remote_entry(filesystem.info(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_folder(location: str) -> bool:
    entry = stat(location)
    return entry is not None and entry.is_folder


def list_folder(location: str) -> list[Entry]:
    """By name; empty if there is no such folder."""
    try:
        entries = _list_remote(location) if is_remote(location) else _list_local(location)
        return sorted(entries, key=lambda entry: entry.name)
    except (FileNotFoundError, NotADirectoryError):
        return []


def open_file(location: str) -> BinaryIO:
    """A seekable file, for libraries that want one. The caller closes it."""
    if not is_remote(location):
        return open(location, "rb")
    filesystem, path = _remote(location)
    file: BinaryIO = filesystem.open(path, "rb", block_size=2**18)
    return file


@contextlib.contextmanager
def reading(location: str) -> Iterator[Reader]:
    """Opens a file for ranged reads by one thread. Not mmap, which crashes on a truncated file."""
    if is_remote(location):
        filesystem, path = _remote(location)
        with filesystem.open(path, "rb", block_size=2**18) as file:
            yield _SeekingReader(file, file.size)
    else:
        with open(location, "rb", buffering=0) as file:
            yield _SeekingReader(file, os.fstat(file.fileno()).st_size)


def write_whole(location: str, data: bytes) -> None:
    """A reader sees all of the file or none of it."""
    if is_remote(location):
        filesystem, path = _remote(location)
        filesystem.pipe_file(path, data)
        return
    folder = os.path.dirname(location)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            file.write(data)
        os.replace(partial, location)
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)


def append(location: str, data: bytes) -> None:
    """Local files only: an object in a bucket cannot grow."""
    os.makedirs(os.path.dirname(location), exist_ok=True)
    with open(location, "ab") as file:
        file.write(data)


def check_driver(location: str) -> None:
    """Raises if the location is in a bucket that we cannot talk to."""
    if is_remote(location):
        _remote(location)


class _SeekingReader:
    def __init__(self, file: Any, size: int) -> None:
        self._file = file
        self.size = size

    def read_at(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)  # A false size must not be allocated.
        if size <= 0 or offset < 0:
            return b""
        self._file.seek(offset)
        data: bytes = self._file.read(size)
        while len(data) < size and (more := self._file.read(size - len(data))):
            data += more
        return data


def _list_local(location: str) -> Iterator[Entry]:
    with os.scandir(location) as found:
        for item in found:
            try:
                info = item.stat()
            except OSError:  # Deleted meanwhile, or a broken link.
                continue
            if entry := _local_entry(item.name, info):
                yield entry


def _local_entry(name: str, info: os.stat_result) -> Entry | None:
    if not (S_ISDIR(info.st_mode) or S_ISREG(info.st_mode)):
        return None  # Reading a pipe or a device might never end.
    return Entry(name, S_ISDIR(info.st_mode), info.st_size, (info.st_mtime_ns, info.st_ino))


def _list_remote(location: str) -> Iterator[Entry]:
    filesystem, path = _remote(location)
    filesystem.invalidate_cache(path)
    for info in filesystem.ls(path, detail=True):
        if info["name"].rstrip("/") != path.rstrip("/"):
            yield _remote_entry(info)


def _remote_entry(info: dict[str, Any]) -> Entry:
    name = info["name"].rstrip("/").rpartition("/")[2]
    stamp = info.get("ETag") or info.get("etag") or info.get("created")
    return Entry(name, info["type"] == "directory", info.get("size") or 0, stamp)


def _remote(location: str) -> tuple[Any, str]:
    import fsspec

    scheme = location.partition("://")[0]
    try:
        filesystem, path = fsspec.core.url_to_fs(location)
    except (ImportError, ValueError) as error:
        advice = f"Install an fsspec driver for it ({error})."
        if scheme in _EXTRAS:
            advice = f"Install the extra: pip install 'tb-layerlens[{_EXTRAS[scheme]}]'"
        raise LayerLensError(f"There is no driver for {scheme}:// locations. {advice}") from error
    return filesystem, path
