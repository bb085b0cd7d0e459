"""What executors keep from one job to the next, as files in Spark's local folder.

Any Python worker of an executor can map such a file, so nothing passes through the JVM twice. A file never changes,
and is only a cache: a task that lacks one says so, and the driver runs it again with all that it needs.
"""

import io
import os
import pickle
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tensorly_stream.spark.files import dumped, loaded, mapped
from tensorly_stream.spark.lease import LEASE_FILE

#: The most bytes that one job carries to the executors. The JVM holds several copies of them.
PARCEL = 2**24
#: The name of the item `Packed`.
PACKED = "packed"
_UNFINISHED_PREFIX = "unfinished."


class ParcelKey(NamedTuple):
    """Which bytes of a `Sent` item a parcel holds."""

    name: str
    #: The partition that it is for, or None for all.
    number: int | None
    #: Its place among the item's parcels for that partition.
    position: int


Parcels = dict[ParcelKey, bytes]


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
        self.name = PACKED

    def value(self, store: "Store") -> Any:
        return store.load(self.name)


class Sent(Item):
    """Values from the driver, by partition; that of None is for all. They travel as `parcels`, once."""

    def __init__(self, values: Iterable[tuple[int | None, Any]]) -> None:
        super().__init__()
        self.parcels: Parcels = {}
        self._counts: dict[int | None, int] = {}
        for number, value in values:
            data = pickle.dumps(value, 5)
            starts = range(0, len(data), PARCEL)
            for position, start in enumerate(starts):
                self.parcels[ParcelKey(self.name, number, position)] = data[start : start + PARCEL]
            self._counts[number] = len(starts)

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "_counts": self._counts}

    def value(self, store: "Store") -> Any:
        number = None if None in self._counts else store.number
        keys = [ParcelKey(self.name, number, position) for position in range(self._counts[number])]
        return pickle.loads(b"".join(map(store.parcel, keys)))


class Call(Item):
    """``function(*arguments)``, with each item among them replaced by its value. With `keep`, it is computed once."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, keep: bool = False) -> None:
        super().__init__()
        self._function = function
        self._arguments = arguments
        self._keep = keep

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
        self._item = item
        self._long = long

    def value(self, store: "Store") -> memoryview:
        with suppress(Missing):
            return store.read(self.name)
        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5)
        pickler.fast = True  # Without a memo, equal values give equal bytes, on whichever executor.
        pickler.dump(self._item.value(store))
        data = file.getbuffer()
        if len(data) >= self._long:
            store.write(self.name, [data])
        return data

    def needs(self) -> Iterator[Item]:
        yield self
        yield from self._item.needs()


class Store:
    """One partition's view of the files in a call's `folder`. It first writes the `parcels` that are for it."""

    def __init__(self, folder: Path, number: int, parcels: Parcels | None = None) -> None:
        self.number = number
        self._folder = folder
        self._parcels = parcels or {}
        self._values: dict[str, Any] = {}
        for key, data in self._parcels.items():
            if key.number in (None, number):
                self._write(self._path(*key), [data])

    def parcel(self, key: ParcelKey) -> bytes | memoryview:
        """Return the bytes of a parcel."""
        return self._parcels.get(key) or self._read(self._path(*key))

    def save(self, name: str, value: Any) -> None:
        """Write a value so that `load` need not copy its arrays."""
        self.write(name, dumped(value))
        self._values[name] = value

    def load(self, name: str) -> Any:
        """Return a value that was saved."""
        if name not in self._values:
            self._values[name] = loaded(self.read(name))
        return self._values[name]

    def read(self, name: str) -> memoryview:
        """Return the bytes of an item's file."""
        return self._read(self._path(name, self.number))

    def write(self, name: str, pieces: Iterable[Any]) -> None:
        """Write an item's file, unless it is there."""
        self._write(self._path(name, self.number), pieces)

    def _path(self, *key: Any) -> Path:
        return self._folder / ".".join(map(str, key))

    def _read(self, path: Path) -> memoryview:
        try:
            return mapped(path)
        except FileNotFoundError:
            raise Missing from None

    def _write(self, path: Path, pieces: Iterable[Any]) -> None:
        if path.exists():
            return
        with suppress(FileNotFoundError):  # The lease has run out. Whoever needs the file will say so.
            with tempfile.NamedTemporaryFile(
                prefix=_UNFINISHED_PREFIX, dir=self._folder, delete=False
            ) as file:
                file.writelines(pieces)
            with suppress(PermissionError):  # On Windows, another worker has just written and mapped it.
                os.replace(file.name, path)


def keep_only(folder: Path, names: Collection[str]) -> None:
    """Remove the files of all other items."""
    with suppress(FileNotFoundError):
        for file in os.listdir(folder):
            is_of_item = file != LEASE_FILE and not file.startswith(_UNFINISHED_PREFIX)
            if is_of_item and file.partition(".")[0] not in names:
                with suppress(FileNotFoundError, PermissionError):  # Windows keeps a file while it is mapped.
                    (folder / file).unlink()
