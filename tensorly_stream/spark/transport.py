"""Jobs over partitions that are packed once.

Spark caches two tables. `packed`, on disk, holds each partition's bytes, and Spark computes it again if an executor is
lost. `places` has one small row for each partition, and computing that row writes the partition to the executor's
`Store`. A job reads only `places`, which draws its task to that executor. The function, with what the executors have
not yet seen, travels in the closure.

Spark may run a task elsewhere all the same. It then finds no files and returns nothing, and the job is run again.
No setting is changed, since settings belong to all threads of a session.
"""

import itertools
import pickle
import time
import uuid
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from operator import getitem
from typing import Any, TypeVar

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import functions as F

from tensorly_stream.spark import store
from tensorly_stream.spark.files import dumped
from tensorly_stream.spark.lease import LEASE_FACTOR, Lease
from tensorly_stream.spark.store import PACKED, Call, Item, Missing, Parcels, Pickled, Sent, Store
from tensorly_stream.spark.wire import (
    BYTES,
    CACHED_ROW,
    LONG_ROW,
    Batches,
    as_rows,
    by_partition,
    spare_the_collector,
)

Key = TypeVar("Key")
#: Turns a partition's rows into what is kept of them, and a summary for the driver.
Packer = Callable[[list[pa.RecordBatch]], tuple[Any, Any]]
#: Each partition's bytes, in pieces.
Replies = dict[int, list[pa.Buffer]]

# The most bytes that one job brings back. They pass through the driver's heap, which is 1 GB by default.
_MOST_RETURNED = 2**26
# The most bytes of parcels in a job that returns something. Connect keeps the last 32 such plans on its heap, twice.
_MOST_IN_QUERY = 2**22
# Seconds. Executors keep their files for longer if the last few jobs were far apart.
_SHORTEST_LEASE = 4.0
_N_RECENT_JOBS = 8
# How often a task is tried whose parcels take several jobs, which Spark may give to different executors.
_N_ATTEMPTS = 10


class Transport:
    """Packs each partition of `rows`, and runs functions on them in `n_tasks` tasks. `cleanup` releases them."""

    def __init__(self, rows: Any, packer: Packer, n_tasks: int, cleanup: ExitStack) -> None:
        self._session = rows.sparkSession
        self._token = f"tensorly_stream_{uuid.uuid4().hex}"
        #: The partitions that have rows.
        self._numbers: list[int] = []
        #: The items whose files may be needed again, and those of them that have been sent to `_places`.
        self._items: weakref.WeakSet[Item] = weakref.WeakSet()
        self._delivered: weakref.WeakSet[Sent] = weakref.WeakSet()
        self._job_starts: deque[float] = deque(maxlen=_N_RECENT_JOBS)

        cleanup.callback(self._remove_files, n_tasks)
        numbered = rows.withColumn("number", F.spark_partition_id())
        packed = numbered.mapInArrow(partial(_pack, packer), BYTES).coalesce(n_tasks)
        self._packed = self._cached(packed, StorageLevel.DISK_ONLY, cleanup)
        self._places_cleanup = cleanup.enter_context(ExitStack())
        self._place_partitions()

    def summaries(self) -> Iterator[tuple[int, Any]]:
        """Pack the partitions. Yield the number and the summary of each that has rows."""
        replies = _collected(self._packed.where("is_summary"))
        self._numbers = sorted(replies)
        return _unpickled(replies)

    def run(self, item: Item) -> Iterator[tuple[int, Any]]:
        """Yield each partition's number and its value of `item`, in order."""
        portion = _MOST_RETURNED // len(self._numbers)
        pickled = Pickled(item, portion)
        replies: Replies = defaultdict(list)
        for start in itertools.count(0, portion):
            portions = self._fetch(Call(getitem, pickled, slice(start, start + portion)))
            for number, pieces in portions.items():
                replies[number] += pieces
            if all(sum(map(len, pieces)) < portion for pieces in portions.values()):
                break
        return _unpickled(replies)

    def _fetch(self, item: Item) -> Replies:
        """Return each partition's value of `item`, which is bytes."""
        self._items.update(item.needs())
        replies = self._run_in_place(item)
        if len(replies) < len(self._numbers):
            # Without new places, every later job would wait for the same busy executor.
            self._place_partitions()
            replies |= self._run_in_place(item)
        for attempt in itertools.count():
            missed = [number for number in self._numbers if number not in replies]
            if not missed:
                break
            if attempt == _N_ATTEMPTS:
                raise RuntimeError(
                    "X changed while it was being fitted, or other jobs keep taking the executors. "
                    "Cache X, or raise spark.locality.wait."
                )
            replies |= self._run_anywhere(item, missed)
        return replies

    def _place_partitions(self) -> None:
        """Have the next job write each partition to the executor that Spark then chooses, and later jobs follow."""
        self._places_cleanup.close()
        self._delivered.clear()
        places = self._written(self._packed)
        self._places = self._cached(places, StorageLevel.MEMORY_AND_DISK_DESER, self._places_cleanup)

    def _run_in_place(self, item: Item) -> Replies:
        """Run tasks that count on the files of earlier ones."""
        new = [each for each in _sent_for(item) if each not in self._delivered]
        parcels = {key: data for each in new for key, data in each.parcels.items()}
        replies = self._run_after_delivery(self._places, parcels, item, _MOST_IN_QUERY)
        self._delivered.update(new)
        return replies

    def _run_anywhere(self, item: Item, numbers: list[int]) -> Replies:
        """Run tasks that bring their partition, and all else that they need."""
        parcels = {key: data for each in _sent_for(item) for key, data in each.parcels.items()}
        sizes = dict.fromkeys(numbers, 0)
        for key, data in parcels.items():
            if key.number in sizes:
                sizes[key.number] += len(data)
        replies: Replies = {}
        for group in _in_loads(sizes):
            places = self._written(self._packed.where(F.col("number").isin(group)))
            theirs = {key: data for key, data in parcels.items() if key.number in (None, *group)}
            replies |= self._run_after_delivery(places, theirs, item, store.PARCEL)
        return replies

    def _run_after_delivery(self, places: Any, parcels: Parcels, item: Item, most_in_query: int) -> Replies:
        """Send the parcels in jobs of their own, but for a last few that can go with `item`."""
        sizes = {key: len(data) for key, data in parcels.items()}
        loads = _in_loads(sizes)
        last = loads.pop() if sum(sizes[key] for key in loads[-1]) <= most_in_query else []
        for keys in loads:
            self._job(places, {key: parcels[key] for key in keys}, None)
        return self._job(places, {key: parcels[key] for key in last}, item)

    def _job(self, places: Any, parcels: Parcels, item: Item | None) -> Replies:
        self._job_starts.append(time.monotonic())
        names = {PACKED, *(each.name for each in self._items)}
        tasks = places.mapInArrow(partial(_compute, self._lease(), names, parcels, item), BYTES)
        if item is not None:
            return _collected(tasks)
        tasks.write.format("noop").mode("append").save()  # Connect does not keep the plan of a command.
        return {}

    def _lease(self) -> Lease:
        gaps = [later - earlier for earlier, later in itertools.pairwise(self._job_starts)]
        return Lease(self._token, max(_SHORTEST_LEASE, LEASE_FACTOR * max(gaps, default=0.0)))

    def _written(self, packed: Any) -> Any:
        """Return the numbers of some partitions, whose computation writes them to the executor's files."""
        return packed.where(~F.col("is_summary")).mapInArrow(partial(_write, self._lease()), "number integer")

    def _cached(self, frame: Any, level: StorageLevel, cleanup: ExitStack) -> Any:
        """As a view, the plan stays on a Connect server, which would otherwise get and analyse it for each job."""
        view = f"tensorly_stream_{uuid.uuid4().hex}"
        frame.createTempView(view)
        cleanup.callback(self._session.catalog.dropTempView, view)
        return self._session.table(view).persist(level)

    def _remove_files(self, n_tasks: int) -> None:
        # Tasks without a preferred place are spread over the executors that are free. The rest wait out their lease.
        tasks = self._session.range(n_tasks, numPartitions=n_tasks)
        tasks.mapInArrow(partial(_remove, self._lease()), BYTES).toArrow()


def _sent_for(item: Item) -> set[Sent]:
    return {each for each in item.needs() if isinstance(each, Sent)}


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


def _collected(rows: Any) -> Replies:
    return {number: list(pieces) for number, pieces in by_partition(rows.toArrow().to_batches())}


def _unpickled(replies: Replies) -> Iterator[tuple[int, Any]]:
    for number in sorted(replies):
        yield number, pickle.loads(b"".join(replies.pop(number)))


# The rest runs on the executors.


def _pack(packer: Packer, batches: Batches) -> Batches:
    spare_the_collector()
    if rows := list(filter(len, batches)):
        number = rows[0]["number"][0].as_py()
        packed, summary = packer(rows)
        yield from as_rows(number, pickle.dumps(summary), CACHED_ROW, is_summary=True)
        for part in dumped(packed):
            yield from as_rows(number, part, CACHED_ROW)


def _write(lease: Lease, batches: Batches) -> Batches:
    spare_the_collector()
    with lease.held() as folder:
        for number, pieces in by_partition(batches):
            Store(folder, number).write(PACKED, pieces)
            yield pa.record_batch({"number": pa.array([number], pa.int32())})


def _compute(
    lease: Lease, names: Collection[str], parcels: Parcels, item: Item | None, batches: Batches
) -> Batches:
    spare_the_collector()
    with lease.held() as folder:
        store.keep_only(folder, names)
        for batch in batches:
            for number in batch["number"].to_pylist():
                files = Store(folder, number, parcels)
                if item is not None:
                    with suppress(Missing):
                        yield from as_rows(number, item.value(files), LONG_ROW)


def _remove(lease: Lease, batches: Batches) -> Batches:
    for _ in batches:
        lease.end()
    yield from ()
