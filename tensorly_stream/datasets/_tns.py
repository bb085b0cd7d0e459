"""FROSTT's text format: one entry a line, its indices and then its value."""

import gzip
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import sparse

from tensorly_stream._core import limits
from tensorly_stream._core.checks import check_int, show
from tensorly_stream.models.packing import to_coo

_CHARACTERS_AT_ONCE = 2**20
# Indices are read as floats, which numpy.savetxt writes, and those are exact below this.
_MAX_INDEX = 2**53


def read_tns(path: str | os.PathLike[str], *, first_index: int | None = None) -> sparse.COO:
    """Read a tensor in the ``.tns`` format of FROSTT and SPLATT.

    Parameters
    ----------
    path : str or path
        A UTF-8 text file, gzipped if its name ends in ``.gz``. Blank lines and ``#`` comments are skipped.
    first_index : {0, 1}, optional
        Where the file's indices start. By default a mode counts from 1, unless it holds the index 0.

    Returns
    -------
    sparse.COO
        Each mode ends at its largest index. Lines for the same cell add up.

    Raises
    ------
    ValueError
        Naming the first line that is not an entry.
    """
    lowest = 0 if first_index is None else check_int(first_index, "first_index", 0, 1)
    file = Path(path).expanduser()
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rt", encoding="utf-8-sig") as text:
            blocks = list(_read_blocks(text, lowest))
    except (UnicodeDecodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(
            f"{file} cannot be read ({error}). It must be UTF-8 text, or a whole gzip file of such text "
            "whose name ends in .gz."
        ) from None
    except ValueError as error:
        raise ValueError(f"{file}, {error}") from None
    if not blocks:
        raise ValueError(f"{file} has no entries, so its shape is unknown. Check that it is the right file.")
    coords = np.concatenate([block[:, :-1].T for block in blocks], axis=1, dtype=np.int64, casting="unsafe")
    values = np.concatenate([block[:, -1] for block in blocks])
    del blocks
    coords -= np.minimum(coords.min(axis=1, keepdims=True), 1) if first_index is None else lowest
    return to_coo(list(coords), values, tuple((coords.max(axis=1) + 1).tolist()))


def _read_blocks(text: IO[str], lowest: int) -> Iterator[np.ndarray]:
    width = 0
    first_line = 1
    while block := text.read(_CHARACTERS_AT_ONCE):
        rest = text.readline(_CHARACTERS_AT_ONCE)
        lines = (block + rest).split("\n")
        if len(rest) == _CHARACTERS_AT_ONCE:
            raise ValueError(f"line {first_line + len(lines) - 1}: too long. Write one entry a line.")
        fields = next(filter(None, map(_fields, lines)), None)
        if fields:
            width = width or len(fields)
            yield _parse(lines, first_line, width, lowest)
        first_line += len(lines) - 1


def _fields(line: str) -> list[str]:
    return line.partition("#")[0].split()


def _parse(lines: list[str], first_line: int, width: int, lowest: int) -> np.ndarray:
    """Return the entries of `lines`; a bad line is found by halving them."""
    try:
        return _entries(lines, width, lowest)
    except ValueError as error:
        if len(lines) == 1:
            raise ValueError(f"line {first_line}: {show(lines[0])} {error}.") from None
    half = len(lines) // 2
    head = _parse(lines[:half], first_line, width, lowest)
    return np.concatenate([head, _parse(lines[half:], first_line + half, width, lowest)])


def _entries(lines: list[str], width: int, lowest: int) -> np.ndarray:
    if not any(map(_fields, lines)):
        return np.empty((0, width))
    try:
        table = np.loadtxt(lines, ndmin=2, quotechar='"')
    except ValueError:
        raise ValueError(
            "is not a list of numbers. Separate them with spaces or tabs, write decimals with a point, and "
            "begin a header or a comment with #"
        ) from None
    if not 2 <= table.shape[1] <= limits.MAX_MODES + 1:
        raise ValueError(f"is not an entry. Write 1 to {limits.MAX_MODES} indices and then a value")
    if table.shape[1] != width:
        raise ValueError(
            f"has {table.shape[1]} numbers, but the first entry has {width}. Give every line the same count"
        )
    indices = table[:, :-1]
    if not ((indices >= lowest) & (indices < _MAX_INDEX) & (indices == np.floor(indices))).all():
        raise ValueError(f"has an index that is not a whole number from {lowest} to 2**53. Correct it")
    if not (np.abs(table[:, -1]) <= limits.MAX_VALUE).all():
        raise ValueError(f"has a value that is not finite or is above {limits.MAX_VALUE:g}. Correct it")
    return table
