"""The saved form of a growing Poisson or missing-cells model."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from tensorly_stream._core.archive import require, take_array
from tensorly_stream._core.checks import check_int, check_real
from tensorly_stream._core.kinds import POISSON
from tensorly_stream._core.limits import MAX_MODES
from tensorly_stream.incremental.ledgers.records import Records
from tensorly_stream.incremental.ledgers.store import EntryStore
from tensorly_stream.incremental.settings import Settings

if TYPE_CHECKING:
    from tensorly_stream.incremental.ledgers.ledger import Ledger

SavedArrays = Mapping[str, np.ndarray]
AnyLedger = TypeVar("AnyLedger", bound="Ledger")


class SumsPart(NamedTuple):
    """A part of a record's sums."""

    columns: slice | int
    least: float | None


def export(model: "Ledger") -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return what to save."""
    meta = {
        name: getattr(model, name)
        for name in ("kind", "seed", "n_updates", "age", "unreviewed", "unfitted", "error")
    }
    meta |= {
        "order": len(model.shape),
        "settings": model.settings.export(),
        "is_empty": not model.shared,
        "has_retired": bool(model.retired),
    }
    arrays = model.shared | model.store.export() | {"columns": model.columns.astype(np.int64)}
    for mode, size in enumerate(model.shape):
        arrays |= _export_records(model, model.records[mode], size, f"mode{mode}")
        if model.retired:
            arrays |= _export_records(model, model.retired[mode], size, f"mode{mode}_retired")
    return meta, arrays | {f"mode{mode}_fixed_factor": factor for mode, factor in model.fixed.items()}


def _export_records(model: "Ledger", records: Records, size: int, prefix: str) -> dict[str, np.ndarray]:
    parts = model.saved_sums(model.settings.rank)
    arrays = {f"{prefix}_{name}": records.sums[:size, part.columns] for name, part in parts.items()}
    if records.means.shape[1]:
        arrays[f"{prefix}_means"] = records.means[:size]
    return arrays | {f"{prefix}_ages": records.ages[:size]}


def restore(cls: type[AnyLedger], meta: Mapping[str, Any], arrays: SavedArrays) -> AnyLedger:
    """Rebuild an exported model, trusting none of it."""
    order = check_int(meta["order"], "order", 2, MAX_MODES)
    settings = Settings.restore(meta["settings"], order, cls.kind)
    rank = settings.rank
    model = replace(
        cls.empty(settings, order),
        seed=check_int(meta["seed"], "seed", 0),
        n_updates=check_int(meta["n_updates"], "n_updates", 0),
        age=check_real(meta["age"], "age"),
    )
    if "mode0_records" in arrays:
        return _from_format_2(model, bool(meta["is_empty"]), arrays)
    n_means, _ = cls.widths(rank)
    records = [_restore_records(model, arrays, f"mode{mode}", n_means) for mode in range(order)]
    shape = tuple(len(own.ages) for own in records)
    forms = {} if meta["is_empty"] else cls.saved_shared(rank, order)
    columns = take_array(arrays, "columns", np.int64, (rank,))
    require(
        np.array_equal(np.sort(columns), np.arange(rank)), "the columns are not an order of the components"
    )
    retired_modes = range(order if meta["has_retired"] else 0)
    return replace(
        model,
        shape=shape,
        records=records,
        shared={name: take_array(arrays, name, np.float64, *form) for name, form in forms.items()},
        store=EntryStore.restore(arrays, shape, math.ulp(0.0) if cls.kind == POISSON else None, model.age),
        columns=columns,
        retired=[_restore_records(model, arrays, f"mode{mode}_retired", 0) for mode in retired_modes],
        fixed={
            mode: take_array(arrays, f"mode{mode}_fixed_factor", np.float64, (shape[mode], rank))
            for mode in settings.fixed_modes
        },
        unreviewed=check_real(meta["unreviewed"], "unreviewed"),
        unfitted=check_real(meta["unfitted"], "unfitted"),
        error=check_real(meta["error"], "error"),
    )


def _restore_records(model: "Ledger", arrays: SavedArrays, prefix: str, n_means: int) -> Records:
    rank = model.settings.rank
    ages = take_array(arrays, f"{prefix}_ages", np.float64, (None,), 0, np.nextafter(model.age, np.inf))
    records = Records.zeros(len(ages), n_means, model.widths(rank)[1])._replace(ages=ages)
    if n_means:
        records.means[:] = take_array(arrays, f"{prefix}_means", np.float64, records.means.shape)
    for name, (columns, least) in model.saved_sums(rank).items():
        part = records.sums[:, columns]
        part[:] = take_array(arrays, f"{prefix}_{name}", np.float64, part.shape, least)
    return records


def _from_format_2(model: AnyLedger, is_empty: bool, arrays: SavedArrays) -> AnyLedger:
    """That format has no entries, so all of its cells are retired."""
    order = len(model.shape)
    shape = tuple(
        len(take_array(arrays, f"mode{mode}_records", np.float64, (None, None))) for mode in range(order)
    )
    if is_empty:
        widths = model.widths(model.settings.rank)
        return replace(model, shape=shape, records=[Records.zeros(size, *widths) for size in shape])
    records, shared = model.from_format_2(model.settings, order, arrays)
    retired = [Records(own.means[:, :0], own.sums.copy(), own.ages.copy()) for own in records]
    return replace(model, shape=shape, records=records, shared=shared, retired=retired)
