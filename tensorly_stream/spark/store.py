"""What executors keep from one job to the next, as files in Spark's local folder.

Any Python worker of an executor can map such a file, so nothing passes through the JVM twice. A file never changes,
and is only a cache: a task that lacks one says so, and the driver runs it again with all that it needs.
"""

import io
import itertools
import mmap
import os
import pickle
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

#: The most bytes that one job carries to the executors. The JVM holds several copies of them.
PARCEL = 2**24
_ALIGNMENT = 64
# Seconds after which files that their call could not remove are removed by another.
_STALE = 24 * 3600
_PACKED = "packed"

#: Bytes for a file, by the name of their `Item`, the partition (None for all) and their place among the item's.
Parcels = dict[tuple[str, int | None, int], bytes]


class Missing(Exception):
    """This executor lacks a file."""


class Item:
    """Stands for a value of each partition, among the arguments of a `Call`."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex

    def value(self, store: "Store") -> Any:
        """Return the value, on an executor."""
        raise NotImplementedError

    def needs(self) -> Iterator["Item"]:
        """Yield this and all that it is computed from."""
        yield self


class Packed(Item):
    """The partition's own packed entries."""

    def __init__(self) -> None:
        self.name = _PACKED

    def value(self, store: "Store") -> Any:
        return store.load(self.name)


class Sent(Item):
    """Values from the driver, by partition; that of None is for all. They travel as `parcels`, once."""

    def __init__(self, values: Iterable[tuple[int | None, Any]]) -> None:
        super().__init__()
        self.parcels: Parcels = {}
        self.is_delivered = False
        self._counts: dict[int | None, int] = {}
        for number, value in values:
            data = pickle.dumps(value, 5)
            starts = range(0, len(data), PARCEL)
            self.parcels |= {(self.name, number, at): data[s : s + PARCEL] for at, s in enumerate(starts)}
            self._counts[number] = len(starts)

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "_counts": self._counts}

    def value(self, store: "Store") -> Any:
        number = None if None in self._counts else store.number
        return pickle.loads(
            b"".join(store.parcel(self.name, number, at) for at in range(self._counts[number]))
        )


class Call(Item):
    """``function(*arguments)``, with each item among them replaced by its value. With `keep`, it is computed once."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, keep: bool = False) -> None:
        super().__init__()
        self._function, self._arguments, self._keep = function, arguments, keep

    def value(self, store: "Store") -> Any:
        if self._keep:
            with suppress(Missing):
                return store.load(self.name)
        result = self._function(
            *(each.value(store) if isinstance(each, Item) else each for each in self._arguments)
        )
        if self._keep:
            store.save(self.name, result)
        return result

    def needs(self) -> Iterator[Item]:
        yield self
        for each in self._arguments:
            if isinstance(each, Item):
                yield from each.needs()


class Pickled(Item):
    """The bytes of an item's value. If there are `long` or more, they are kept, to be fetched in portions."""

    def __init__(self, item: Item, long: int) -> None:
        super().__init__()
        self._item, self._long = item, long

    def value(self, store: "Store") -> memoryview:
        with suppress(Missing):
            return store.read(self.name)
        pickler = pickle.Pickler(file := io.BytesIO(), 5)
        pickler.fast = True  # Without a memo, equal values give equal bytes, on whichever executor.
        pickler.dump(self._item.value(store))
        if len(data := file.getbuffer()) >= self._long:
            store.write(self.name, [data])
        return data

    def needs(self) -> Iterator[Item]:
        yield self
        yield from self._item.needs()


class Store:
    """One partition's view of the files of the call `token`."""

    def __init__(self, token: str, number: int, parcels: Parcels | None = None) -> None:
        self.number, self._parcels = number, parcels or {}
        self._folder, self._loaded = _root() / token, dict[str, Any]()
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        for key, data in self._parcels.items():
            if key[1] in (None, number) and not self._path(*key).exists():
                self._write(self._path(*key), [data])

    def parcel(self, name: str, number: int | None, at: int) -> Any:
        """Return the bytes of a parcel."""
        return self._parcels.get((name, number, at)) or _mapped(self._path(name, number, at))

    def save(self, name: str, value: Any) -> None:
        """Write a value so that `load` need not copy its arrays."""
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(value, 5, buffer_callback=buffers.append)
        views = [buffer.raw() for buffer in buffers]
        padded = [part for view in views for part in (view, bytes(-len(view) % _ALIGNMENT))]
        ends = list(itertools.accumulate(map(len, padded), initial=0))
        index = pickle.dumps((body, list(map(slice, ends[:-1:2], ends[1::2]))))
        self.write(name, [*padded, index, len(index).to_bytes(8)])
        self._loaded[name] = value

    def load(self, name: str) -> Any:
        """Return a value that was saved."""
        if name not in self._loaded:
            data = self.read(name)
            body, spans = pickle.loads(data[-8 - int.from_bytes(data[-8:]) : -8])
            self._loaded[name] = pickle.loads(body, buffers=[data[span] for span in spans])
        return self._loaded[name]

    def read(self, name: str) -> memoryview:
        """Return the file of a saved value."""
        return _mapped(self._path(name, self.number))

    def write(self, name: str, pieces: Iterable[Any]) -> None:
        """Put back what `read` returned."""
        self._write(self._path(name, self.number), pieces)

    def keep_only(self, names: Collection[str]) -> None:
        """Remove the files of all other items."""
        for file in os.listdir(self._folder):
            if not file.startswith("tmp") and file.partition(".")[0] not in names:
                (self._folder / file).unlink(missing_ok=True)

    def _path(self, *key: Any) -> Path:
        return self._folder / ".".join(map(str, key))

    def _write(self, path: Path, pieces: Iterable[Any]) -> None:
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            file.writelines(pieces)
        os.replace(file.name, path)


def remove(token: str) -> None:
    """Remove this executor's files of one call, and any that earlier calls had to leave."""
    with suppress(FileNotFoundError):
        for folder in _root().iterdir():
            with suppress(FileNotFoundError):
                if folder.name == token or folder.stat().st_mtime < time.time() - _STALE:
                    shutil.rmtree(folder, ignore_errors=True)


def _root() -> Path:
    """Spark tells its Python workers these folders, and removes them with the executor."""
    return Path(os.environ["SPARK_LOCAL_DIRS"].split(",")[0], "tensorly-stream")


def _mapped(path: Path) -> memoryview:
    try:
        with path.open("rb") as file:
            # Kernels are compiled for writable arrays. No page is copied, since none is written.
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except FileNotFoundError:
        raise Missing from None
