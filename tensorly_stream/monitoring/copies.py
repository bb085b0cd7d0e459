"""What a track and a learner consist of, by name: for copies, larger copies and saved files."""

import numpy as np

from tensorly_stream._compiled.state import State, resized
from tensorly_stream.monitoring.learner import Learner, Workspace
from tensorly_stream.monitoring.series import Series
from tensorly_stream.monitoring.track import Track


def numbers_of(track: Track) -> dict[str, State]:
    """Return, by the name of each number that a track has learnt, who holds it."""
    own = dict.fromkeys(("n_slots", "n_free", "n_steps", "correlation"), track)
    return own | {"n_flags": track.flags, "n_ticks": track.shares, "n_taken": track.peers.panel}


def slot_tables_of(track: Track) -> dict[str, np.ndarray]:
    """Return what the regular series of a track have learnt. These are not copies."""
    slots = slice(track.n_slots)
    levels = track.levels
    seasons = track.seasons
    panel = track.peers.panel
    return {
        "regulars": track.regulars[slots],
        "free_slots": track.free_slots[: track.n_free],
        "levels": levels.levels[slots],
        "level_weights": levels.weights[slots],
        "slopes": levels.slopes[slots],
        "held_levels": levels.held_levels[slots],
        "held_slopes": levels.held_slopes[slots],
        "level_errors": levels.errors[slots],
        "level_departures": levels.departures[slots],
        "bands": levels.bands,
        "bins": seasons.bins[:, slots],
        "turns": seasons.turns[slots],
        "trusts": seasons.trusts[slots],
        "trust_pools": seasons.pools,
        "members": panel.members[slots],
        "readings": panel.history[slots],
        "is_sampled": panel.is_sampled[slots],
        "peers": panel.peers[slots],
        "peer_means": panel.means[slots],
        "peer_covariances": panel.covariances[slots],
        "verdicts": track.peers.verdicts[slots],
        "stillness": track.peers.stillness[slots],
        "signs": track.peers.signs[slots],
    }


def tables_of(track: Track) -> dict[str, np.ndarray]:
    """Return the parts of all a track's tables that are in use. These are not copies."""
    return slot_tables_of(track) | {
        "shares": track.shares.table[: track.series.size],
        "thin_pools": track.shares.pools,
        "flags": track.flags.kept(),
    }


def with_slots(old: Track, n_slots: int) -> Track:
    """Return a track with room for `n_slots` regular series, to take the place of one whose other tables it keeps."""
    track = _emptied(old, old.series, n_slots)
    track.shares = old.shares
    track.flags = old.flags
    _fill(slot_tables_of(track), slot_tables_of(old))
    return track


def copy_track(old: Track, series: Series, shares: np.ndarray | None = None) -> Track:
    """Return a copy. A new table of series needs its `shares`."""
    track = _emptied(old, series, len(old.regulars))
    _fill(tables_of(track), tables_of(old) | ({} if shares is None else {"shares": shares}))
    return track


def copy_learner(
    old: Learner, series: Series | None = None, shares: dict[str, np.ndarray] | None = None
) -> Learner:
    """Return a copy. With a new table of `series`, `shares` has each track's by its name."""
    learner = Learner.__new__(Learner)
    learner.calendar = old.calendar
    learner.series = series or old.series
    learner.workspace = Workspace(series.limit) if series else old.workspace
    learner.rows = old.rows
    learner.sums = old.sums
    learner.means = old.means
    for name, track in old.tracks().items():
        setattr(learner, name, copy_track(track, learner.series, shares[name] if shares else None))
    learner.step = old.step
    learner.is_started = old.is_started
    return learner


def lengthened(table: np.ndarray, length: int, n_kept: int) -> np.ndarray:
    """Do as `resized`, for a table of records."""
    return resized(_opaque(table), length, n_kept).view(table.dtype)


def _emptied(old: Track, series: Series, n_slots: int) -> Track:
    """Return a track with the numbers of another, and empty tables."""
    track = Track(old.calendar, series, bool(old.is_mean), bool(old.is_used), n_slots, old.peers.longest_hold)
    sources = numbers_of(old)
    for name, owner in numbers_of(track).items():
        setattr(owner, name, getattr(sources[name], name))
    return track


def _fill(tables: dict[str, np.ndarray], sources: dict[str, np.ndarray]) -> None:
    """Copy tables. The shares of a learner that was put aside may end before the latest series."""
    for name, table in tables.items():
        _opaque(table)[: len(sources[name])] = _opaque(sources[name])


def _opaque(table: np.ndarray) -> np.ndarray:
    """Hide the fields of a table's records, which NumPy would copy one by one."""
    return table.view(f"V{table.itemsize}")
