"""The saved file: an uncompressed zip of JSON and ``.npy`` arrays, sealed with a digest of all its bytes."""

import errno
import hashlib
import json
import math
import os
import secrets
import stat
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensorly_stream._core.codec import decode, encode
from tensorly_stream._core.interrupts import uninterrupted

FORMAT = "tensorly-stream"
VERSION = 3

_HEADER = "format.json"
_CONTENT = "model.json"
# The zip's comment, and so the end of the file, is the hexadecimal SHA-256 of every byte before it.
_SEAL_SIZE = 64
_UNSUPPORTED = errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS


class ArchiveError(ValueError):
    """A file is not a saved model that this release can read."""


def write_archive(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    """Write `content`, whose values are anything `encode` takes, so that `path` is always a whole file."""
    # Interrupted, zipfile can raise an error of its own in place of the interrupt.
    with uninterrupted(), _replacing(path) as file:
        write_content(file, content)


def write_content(file: IO[bytes], content: dict[str, Any]) -> None:
    """Write a saved file's bytes to an empty `file`, which can also be read."""
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps({key: encode(value, arrays, key) for key, value in content.items()})
    with zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has a fixed date, so that equal models make equal files.
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps({"format": FORMAT, "version": VERSION}))
        archive.writestr(zipfile.ZipInfo(_CONTENT), text)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)
        archive.comment = bytes(_SEAL_SIZE)
    seal = _digest(file)
    file.seek(-_SEAL_SIZE, os.SEEK_END)
    file.write(seal)


def read_archive(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the content of a saved file, using memory in proportion to the file's real size."""
    with Path(path).expanduser().open("rb") as file:
        return read_content(file, path)


def read_content(file: IO[bytes], path: str | os.PathLike[str]) -> dict[str, Any]:
    """Do what `read_archive` does for an open `file`, which errors call `path`."""
    with blaming(path), zipfile.ZipFile(file) as archive:
        _check_header(archive, path)
        if _digest(file) != file.read():
            raise ValueError("its checksum does not match")
        members = archive.infolist()
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise ValueError("it has been compressed")
        if sum(member.file_size for member in members) > file.seek(0, os.SEEK_END):
            raise ValueError("it declares more data than it holds")
        arrays = {
            member.filename.removesuffix(".npy"): _read_array(archive, member)
            for member in members
            if member.filename.endswith(".npy")
        }
        return json.loads(archive.read(_CONTENT), object_hook=lambda item: decode(item, arrays))


@contextmanager
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Report whatever goes wrong while a file's content is taken in as a fault of that file."""
    try:
        yield
    except (ArchiveError, MemoryError):
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise ArchiveError(
            f"{os.fspath(path)!r} is damaged, edited or not a file written by save() ({reason[:300]}). "
            "Load another copy, or fit the model again."
        ) from error


def require(condition: Any, problem: str) -> None:
    """Refuse a saved file unless `condition` holds. `blaming` puts the `problem` into a message about that file."""
    if not condition:
        raise ValueError(problem)


def take_array(
    arrays: Mapping[str, np.ndarray],
    name: str,
    dtype: Any,
    shape: tuple[int | None, ...],
    low: float | None = None,
    high: float | None = None,
    *,
    finite: bool = True,
) -> np.ndarray:
    """Return a saved array, checked so that a kernel may trust it, C-ordered and writable.

    ``None`` in `shape` allows any length. Every element must lie in ``low <= x < high``.
    """
    array = arrays.get(name)
    if not isinstance(array, np.ndarray) or not np.can_cast(array.dtype, dtype, "equiv"):
        raise ValueError(f"array {name!r} is missing or not of type {np.dtype(dtype)}")
    if array.ndim != len(shape) or any(
        want not in (None, got) for want, got in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(f"array {name!r} has shape {array.shape}, not {shape}")
    if finite and array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"array {name!r} is not finite")
    if (low is not None and (array < low).any()) or (high is not None and (array >= high).any()):
        raise ValueError(f"array {name!r} has values out of range")
    return np.require(array, dtype, ["C", "A", "W", "E"])


def _check_header(archive: zipfile.ZipFile, path: str | os.PathLike[str]) -> None:
    """This comes before the seal, which a later format may define differently."""
    if archive.getinfo(_HEADER).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it has been compressed")  # The other methods expand without bound as they are read.
    with archive.open(_HEADER) as member:
        header = json.loads(member.read(4096))
    if header["format"] != FORMAT or type(header["version"]) is not int or header["version"] < 1:
        raise ValueError("its format is unknown")
    if header["version"] > VERSION:
        raise ArchiveError(
            f"{os.fspath(path)!r} has format version {header['version']}, newer than version {VERSION}, "
            "which this release reads. Upgrade tensorly-stream."
        )


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        if np.lib.format.read_magic(file) != (1, 0):
            raise ValueError(f"{member.filename} has an unknown layout")
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.kind not in "biuf" or math.prod(shape) * dtype.itemsize != member.file_size - file.tell():
            raise ValueError(f"{member.filename} does not hold the numbers it declares")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _digest(file: IO[bytes]) -> bytes:
    """Hash all of `file` but the seal, and stop in front of that."""
    left = file.seek(0, os.SEEK_END) - _SEAL_SIZE
    file.seek(0)
    digest = hashlib.sha256()
    while left > 0 and (block := file.read(min(left, 2**20))):
        digest.update(block)
        left -= len(block)
    return digest.hexdigest().encode()


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a new file that takes the place of `path` once it is whole and on disk."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot save to {os.fspath(path)!r}, which is not a regular file; name a file.")
    temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o666
    try:
        file = open(temporary, "xb+", opener=partial(os.open, mode=mode))  # noqa: SIM115
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with file:
            if target.exists():
                with _if_supported():  # The umask may have taken permissions away.
                    temporary.chmod(mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # The new name survives a power cut only once its folder is on disk.
        with _if_supported():
            folder = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


@contextmanager
def _if_supported() -> Iterator[None]:
    """Skip a step that network folders may refuse."""
    try:
        yield
    except OSError as error:
        if not isinstance(error, PermissionError) and error.errno not in _UNSUPPORTED:
            raise
