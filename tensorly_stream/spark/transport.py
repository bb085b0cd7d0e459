"""Jobs over partitions that are packed once.

Spark caches two tables. `pieces`, on disk, holds each partition's bytes, and Spark computes it again if an executor is
lost. `heads` has one small row for each partition. A job reads only that, which brings its task to the executor
whose `Store` has the partition. The function, with what the executors have not yet seen, travels in the closure.
"""

import gc
import itertools
import pickle
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from operator import getitem, itemgetter
from typing import Any, TypeVar

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from tensorly_stream.spark import store
from tensorly_stream.spark.store import Call, Item, Missing, Packed, Parcels, Pickled, Sent, Store

Key = TypeVar("Key")
Batches = Iterator[pa.RecordBatch]
#: Turns a partition's rows into what is kept of them, and a summary for the driver.
Packer = Callable[[list[pa.RecordBatch]], tuple[Any, Any]]

# The JVM copies a row several times, and its collector copes badly with arrays of half a megabyte or more.
_PIECE = 2**18
# The most bytes that one job brings back. They pass through the driver's heap, which is 1 GB by default.
_MOST_RETURNED = 2**26
_PIECES = StructType().add("number", "integer").add("is_head", "boolean").add("data", "binary")
# Connect would keep the last few dozen closures on the server's heap.
_PLAN_CACHE = "spark.connect.session.planCache.enabled"
# While it writes a cached table, Spark keeps the last hundred batches of this many rows on the heap.
_CACHED_ROWS = "spark.sql.inMemoryColumnarStorage.batchSize"
# Each job writes out its plan, in which an adaptive one has its input twice.
_ADAPTIVE = "spark.sql.adaptive.enabled"


class Transport:
    """Packs each partition of `rows`, and runs functions on them in `n_tasks` tasks. `cleanup` releases them."""

    def __init__(self, rows: Any, packer: Packer, n_tasks: int, cleanup: ExitStack) -> None:
        self._session, self._token = rows.sparkSession, f"tensorly_stream_{uuid.uuid4().hex}"
        self._items: weakref.WeakSet[Item] = weakref.WeakSet()
        self._numbers: list[int] = []
        cleanup.enter_context(_setting(self._session, _PLAN_CACHE, "false"))
        cleanup.callback(self._remove_files, n_tasks)
        numbered = rows.withColumn("number", F.spark_partition_id())
        pieces = numbered.mapInArrow(partial(_pack, self._token, packer), _PIECES).coalesce(n_tasks)
        with _setting(self._session, _CACHED_ROWS, "1"):
            self._pieces = self._cached(pieces, "pieces", StorageLevel.DISK_ONLY, cleanup)
        with _setting(self._session, _ADAPTIVE, "false"):
            heads = self._pieces.where("is_head")
            self._heads = self._cached(heads, "heads", StorageLevel.MEMORY_AND_DISK_DESER, cleanup)
        self._places = self._heads.select("number")

    def summaries(self) -> Iterator[tuple[int, Any]]:
        """Pack the partitions. Yield the number and the summary of each that has rows."""
        found = _joined(self._heads.toArrow())
        self._numbers = sorted(found)
        return _unpickled(found)

    def run(self, item: Item) -> Iterator[tuple[int, Any]]:
        """Yield each partition's number and its value of `item`, in order."""
        size = _MOST_RETURNED // len(self._numbers)
        pickled, found = Pickled(item, size), defaultdict[int, list[pa.Buffer]](list)
        for start in itertools.count(0, size):
            portions = self._fetch(Call(getitem, pickled, slice(start, start + size)))
            for number, pieces in portions.items():
                found[number] += pieces
            if all(sum(map(len, pieces)) < size for pieces in portions.values()):
                break
        return _unpickled(found)

    def _fetch(self, item: Item) -> dict[int, list[pa.Buffer]]:
        """Return each partition's value of `item`, which is bytes."""
        needed = {each.name: each for each in item.needs()}.values()
        self._items.update(needed)
        sent = [each for each in needed if isinstance(each, Sent)]
        new = {key: data for each in sent if not each.is_delivered for key, data in each.parcels.items()}
        *early, last = _in_loads({key: len(data) for key, data in new.items()})
        for keys in early:
            self._job(self._places, {key: new[key] for key in keys}, None)
        found = self._job(self._places, {key: new[key] for key in last}, item)
        for each in sent:
            each.is_delivered = True
        if missed := [number for number in self._numbers if number not in found]:
            found |= self._run_again(
                item, missed, {key: data for each in sent for key, data in each.parcels.items()}
            )
        return found

    def _run_again(self, item: Item, numbers: list[int], parcels: Parcels) -> dict[int, list[pa.Buffer]]:
        """Run tasks that carry all that they need, and so succeed wherever Spark puts them."""
        found, sizes = dict[int, list[pa.Buffer]](), dict.fromkeys(numbers, 0)
        for (_, number, _), data in parcels.items():
            if number in sizes:
                sizes[number] += len(data)
        for group in _in_loads(sizes):
            pieces = self._pieces.where(F.col("number").isin(group) & ~F.col("is_head"))
            theirs = {key: data for key, data in parcels.items() if key[1] is None or key[1] in group}
            found |= self._job(pieces, theirs, item)
        if len(found) < len(numbers):
            raise RuntimeError(
                "X changed while it was being fitted, or the executors' files were removed. Cache X."
            )
        return found

    def _job(self, rows: Any, parcels: Parcels, item: Item | None) -> dict[int, list[pa.Buffer]]:
        names = {Packed().name, *(each.name for each in self._items)}
        return _joined(rows.mapInArrow(partial(_task, self._token, names, parcels, item), _PIECES).toArrow())

    def _cached(self, frame: Any, name: str, level: StorageLevel, cleanup: ExitStack) -> Any:
        """As a view, the plan stays on a Connect server, which would otherwise get and analyse it for each job."""
        frame.createTempView(view := f"{self._token}_{name}")
        cleanup.callback(self._session.catalog.dropTempView, view)
        return self._session.table(view).persist(level)

    def _remove_files(self, n_tasks: int) -> None:
        # Tasks without a preferred place are spread over all executors.
        tasks = self._session.range(n_tasks, numPartitions=n_tasks)
        tasks.mapInArrow(partial(_remove, self._token), _PIECES).toArrow()


@contextmanager
def _setting(session: Any, name: str, value: str) -> Iterator[None]:
    before = session.conf.get(name, None)
    session.conf.set(name, value)
    try:
        yield
    finally:
        if before is None:
            session.conf.unset(name)
        else:
            session.conf.set(name, before)


def _in_loads(sizes: dict[Key, int]) -> list[list[Key]]:
    """Cut the keys into groups, at least one, that are each small enough for a job."""
    loads: list[list[Key]] = [[]]
    total = 0
    for key, size in sizes.items():
        if total and total + size > store.PARCEL:
            loads.append([])
            total = 0
        loads[-1].append(key)
        total += size
    return loads


def _cut(number: int, data: Any, is_head: bool = False) -> Batches:
    for start in range(0, len(data) or 1, _PIECE):
        piece = bytes(data[start : start + _PIECE])
        yield pa.record_batch(
            {"number": pa.array([number], pa.int32()), "is_head": [is_head], "data": [piece]}
        )


def _joined(table: pa.Table) -> dict[int, list[pa.Buffer]]:
    pieces = defaultdict(list)
    for number, data in zip(table["number"].to_pylist(), table["data"], strict=True):
        pieces[number].append(data.as_buffer())
    return dict(pieces)


def _unpickled(pieces: dict[int, list[pa.Buffer]]) -> Iterator[tuple[int, Any]]:
    for number in sorted(pieces):
        yield number, pickle.loads(b"".join(pieces.pop(number)))


@cache
def spare_the_collector() -> None:
    """Spark collects garbage after each task. Visiting the modules that we import would take 70 ms each time."""
    gc.collect()
    gc.freeze()


def _pack(token: str, packer: Packer, batches: Batches) -> Batches:
    spare_the_collector()
    if rows := list(filter(len, batches)):
        files, name = Store(token, rows[0]["number"][0].as_py()), Packed().name
        packed, summary = packer(rows)
        files.save(name, packed)
        yield from _cut(files.number, pickle.dumps(summary), is_head=True)
        yield from _cut(files.number, files.read(name))


def _task(token: str, names: set[str], parcels: Parcels, item: Item | None, batches: Batches) -> Batches:
    spare_the_collector()
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, pieces in itertools.groupby(rows, itemgetter("number")):
        files = Store(token, number, parcels)
        files.keep_only(names)
        if "data" in (first := next(pieces)):
            files.write(Packed().name, map(itemgetter("data"), itertools.chain([first], pieces)))  # noqa: B031
        if item is not None:
            with suppress(Missing):
                yield from _cut(number, item.value(files))


def _remove(token: str, batches: Batches) -> Batches:
    for _ in batches:
        store.remove(token)
    yield from ()
