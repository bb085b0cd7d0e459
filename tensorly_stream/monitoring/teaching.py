"""How a track learns a step: first every regular series, and then the shares of all that had rows.

An amount that is further than `LIMIT` from what was due is learnt as if it were at the limit. A thin series that is so
far off, or whose rows repeat, becomes regular. A regular one whose rows have faded becomes thin again.
"""

import math

import numpy as np

from tensorly_stream._compiled.calls import call
from tensorly_stream._compiled.jit import inlined, kernel
from tensorly_stream._compiled.state import Floats
from tensorly_stream._core.limits import MIN_SCALE
from tensorly_stream.monitoring import regulars
from tensorly_stream.monitoring.constants import (
    FEW,
    FLAGGED_GROWTH,
    LIMIT,
    LITTLE,
    PATIENCE,
    SLACK,
    YOUNG_SHARE,
)
from tensorly_stream.monitoring.distribution import amount_at, first_spread, median, surprise
from tensorly_stream.monitoring.flags import RATE
from tensorly_stream.monitoring.regulars import seasonal
from tensorly_stream.monitoring.series import CELL
from tensorly_stream.monitoring.track import ACTIVITIES, FADED, N_ACTIVITY_POOLS, RIPE, Track


@kernel
def teach(track: Track, present: np.ndarray, amounts: Floats, counts: Floats, exposure: float) -> None:
    """Learn the step looked at, in which the series in `present` had rows. The stream is the first of those."""
    shares = track.shares
    if not track.n_slots:
        track.promote(0, 0.0, 0.0, 0.0, 0.0)
    teach_regulars(track, amounts, counts, exposure, 1.0, 1)
    if track.compare_peers:
        call(track.compare_peers, (track,))
    size_before = shares.tick()
    for position in present:
        if track.is_mean:
            if track.series.kinds[position] == CELL:
                _teach_mean(track, position, amounts[position] / counts[position])
        elif amounts[position] or not position:
            _teach_share(track, position, amounts[position], counts[position], amounts[0], size_before)
        own = shares.table[position]
        if own.slot:
            track.regulars[own.slot - 1].regularity = own.regularity
            track.regulars[own.slot - 1].last_tick = own.tick


@inlined
def _teach_share(
    track: Track, position: int, raw: float, count: float, stream_amount: float, size_before: float
) -> None:
    """Add a series' amount to its share. A regular one's has been bounded already."""
    shares = track.shares
    own = shares.table[position]
    fade = shares.fade_since(own.tick)
    if own.slot:
        regular = track.regulars[own.slot - 1]
        own.has_fractions = not regular.grain
        square = regulars.dispersion(regular, abs(raw)) * (1.0 if regular.unit else abs(raw))
        shares.add(position, track.step, raw, square, 0.0, fade)
        return
    due = raw
    due_size = abs(raw)
    if size_before > MIN_SCALE:
        scale = fade / size_before * (track.stream_size() if track.regulars[0].unit else stream_amount)
        due = own.mass * scale
        due_size = own.size * scale
    own.has_fractions |= raw != np.floor(raw)
    dispersion = shares.dispersion(position)
    amount = raw
    if shares.pools[track.series.kinds[position]].n_active > FEW:
        bound = amount_at(LIMIT, due_size, dispersion)
        amount = min(max(raw, -bound), bound)
    is_beyond = amount != raw
    square = (1.0 + FLAGGED_GROWTH) * dispersion * abs(amount) if is_beyond else (amount - due) ** 2
    shares.add(position, track.step, amount, square, size_before, fade)

    lived = shares.table[0].size - (0.0 if is_beyond else own.size_before)
    if (own.regularity >= RIPE or is_beyond) and lived > MIN_SCALE:
        n_steps = lived / max(track.stream_size(), MIN_SCALE)
        dispersion = dispersion if is_beyond else shares.dispersion(position)
        slot = track.promote(position, own.mass / n_steps, own.size / n_steps, n_steps, dispersion)
        if slot < 0:
            return
        regular = track.regulars[slot]
        regular.row_size = abs(amount) / count
        regular.empty_share = 1.0 - own.n_active / shares.table[0].n_active
        if is_beyond:
            index = max(track.index(0), LITTLE)
            regulars.follow(regular, math.copysign(LIMIT, raw), raw, index, 1.0, PATIENCE / track.patience)


@inlined
def _teach_mean(track: Track, position: int, mean: float) -> None:
    """Do as `_teach_share` for a cell's mean."""
    shares = track.shares
    own = shares.table[position]
    if own.slot:
        square = min((mean - track.regulars[own.slot - 1].usual) ** 2, LIMIT**2 * shares.dispersion(position))
        shares.add(position, track.step, mean, square, 0.0, shares.fade_since(own.tick))
        return
    latest = own.latest
    earlier = (own.mass - latest) / (own.n_active - 1.0) if own.n_active > 1.5 else latest
    square = (mean - own.mass / own.n_active) ** 2 if own.n_active else 0.0
    shares.add(position, track.step, mean, square, 0.0, shares.fade_since(own.tick))
    own.latest = mean
    if own.regularity >= RIPE:
        # It starts from a median, so that a wild one among its first means leaves no trace.
        middle = median(earlier, latest, mean)
        variance = first_spread(earlier, latest, mean) ** 2
        track.promote(
            position,
            middle,
            abs(middle),
            own.n_active,
            variance if variance or middle else shares.dispersion(position),
        )


@kernel
def teach_regulars(
    track: Track, amounts: Floats, counts: Floats, exposure: float, n_passed: float, is_taught: int
) -> None:
    """Teach every regular series the step looked at, or a silence of `n_passed` steps.

    `amounts` become what was learnt. Unless it `is_taught`, only the seasons see the step.
    """
    calendar = track.calendar
    is_silence = not counts[0]
    ageing = min(exposure, calendar.bin_length)
    # A young track soon forgets the errors that it made before it knew the season.
    error_memory = min(calendar.error_memory, FEW + YOUNG_SHARE * track.n_steps)
    fade = error_memory / (error_memory + ageing)
    track.n_steps += n_passed
    track.levels.age(ageing, track.n_steps, fade)
    track.seasons.share_trust()
    track.n_deviations = track.deviations = track.squared_deviations = track.stream_excess = 0.0
    for slot in range(track.is_mean, track.n_slots):
        own = track.regulars[slot]
        position = own.series
        if slot < track.peers.capacity:
            is_read = position >= 0 and counts[position] > 0
            track.peers.readings[slot] = amounts[position] / counts[position] if is_read else np.nan
        if position < 0:
            continue
        count = counts[position]
        n_steps = min(count, 1.0) if track.is_mean else exposure
        raw = amounts[position] / (count if track.is_mean else exposure) if count else 0.0
        if amounts[position] != np.floor(amounts[position]):
            own.grain = 0.0
        learnt = _teach_one(track, slot, raw, n_steps, min(ageing, n_steps), fade, is_silence, is_taught)
        track.levels.hold(slot)
        if track.is_mean or exposure >= n_passed:
            spread = math.sqrt(regulars.dispersion(own, 0.0)) if own.unit else 0.0
            first_mean = track.seasons.record(slot, raw, learnt, n_steps, n_passed, own.unit, spread)
            if not math.isnan(first_mean):  # The season is known from now on, and the level goes with it.
                track.restart(slot, first_mean, calendar.shortest)
        own.doubt = max(own.doubt - n_passed, 0.0)
        if is_silence:
            continue
        if count:
            amounts[position] = learnt * (count if track.is_mean else exposure)
        if not (track.is_mean or own.unit):
            _follow_rows(track, slot, amounts[position] / count if count else 0.0)
        _follow_activity(track, slot, count > 0)
    if track.n_deviations > 1:
        n_pairs = track.n_deviations * (track.n_deviations - 1.0)
        product = (track.deviations**2 - track.squared_deviations) / n_pairs
        track.correlation += (product - track.correlation) / min(track.n_steps, calendar.memory)


@inlined
def _follow_rows(track: Track, slot: int, row_size: float) -> None:
    """Learn what a regular series' mean row brought in this tick, which is 0 if it had none."""
    own = track.regulars[slot]
    gain = 1.0 / min(track.shares.n_ticks + 1.0, FEW * track.calendar.regular_gap)
    own.empty_share += gain * ((row_size == 0) - own.empty_share)
    if row_size:
        own.row_size += (row_size - own.row_size) / FEW


@inlined
def _follow_activity(track: Track, slot: int, has_rows: bool) -> None:
    """Put a regular series in the pool of those with rows as often, or make it thin if they have faded."""
    own = track.regulars[slot]
    memory = FEW * track.calendar.regular_gap
    own.activity += has_rows - own.activity / (memory + 0.5)
    own.pool = N_ACTIVITY_POOLS * track.series.kinds[own.series]
    for share in ACTIVITIES:
        own.pool += own.activity > share * memory
    if slot and not has_rows and own.regularity * track.shares.fade_of_regularity(own.last_tick) < FADED:
        # While it has rows, a season of its own that has earned trust is reason enough to stay.
        is_kept = own.activity >= FADED and track.seasons.is_trusted(slot)
        if not is_kept:
            track.demote(slot)


@inlined
def _teach_one(
    track: Track,
    slot: int,
    raw: float,
    n_steps: float,
    ageing: float,
    fade: float,
    is_silence: bool,
    is_taught: int,
) -> float:
    """Learn a series' amount per step in `n_steps`, which may be 0. Return the amount as it was learnt."""
    own = track.regulars[slot]
    index = track.index(slot)
    due = seasonal(own, own.usual, index)
    if not n_steps:
        return due
    dispersion = regulars.dispersion(own, due)
    # Nothing is known to be strange before the shortest cycle has been seen.
    is_guarded = track.n_steps > max(track.calendar.shortest, FEW)
    z = regulars.distance(own, raw, due, dispersion) if is_guarded else 0.0
    plain = seasonal(own, own.usual, track.seasons.plain)
    was_first_turn_odd = abs(z) > LIMIT and abs(raw - plain) < abs(due - plain)
    learnt = raw
    if abs(z) > LIMIT:
        # What befalls the whole stream is logged only for the series that are much of it.
        track.stream_excess = track.stream_excess if slot else abs(raw - due)
        if not (track.is_mean or was_first_turn_odd) and abs(raw - due) > LITTLE * track.stream_excess:
            score = abs(z) if own.unit else surprise(max(raw, 0.0), due, dispersion, LITTLE)
            track.flags.add(track.step, own.series, score, RATE, raw, due)
        z = math.copysign(LIMIT, z)
        learnt = regulars.at_distance(own, z, due, dispersion)
    elif raw < 0 and not own.unit:
        regulars.make_signed(own, raw)
        due = seasonal(own, own.usual, index)
    track.n_deviations += 1.0
    track.deviations += z
    track.squared_deviations += z * z
    if is_taught:
        track.seasons.learn_trust(slot, own.unit, own.pool, raw, learnt, ageing)

    # Without its season, an amount is compared with the level times `weight`.
    offset = own.unit * (index - 1.0)
    weight = 1.0 if own.unit else max(index, SLACK)
    amount = learnt - offset
    # A silence of the whole stream is never a lasting change.
    gain = 0.0 if is_silence else min(weight, 1.0) * PATIENCE / track.patience
    # Readings drift by nature, so only those beyond the limit count.
    z = 0.0 if track.is_mean and abs(z) < LIMIT else z
    has_changed = regulars.follow(own, z, (raw - offset) * n_steps, weight * n_steps, n_steps, gain)
    if own.run <= n_steps and is_taught:
        if own.weight:
            square = n_steps * (learnt - due) ** 2
            if own.run:
                square = min(
                    square, FLAGGED_GROWTH * own.squares + n_steps * dispersion * (1.0 if own.unit else due)
                )
            own.squares = fade * own.squares + square
            own.noise = fade * own.noise + n_steps * regulars.noise(own, due)
            track.levels.judge(slot, amount, weight, n_steps, fade)
        track.levels.learn(slot, amount * n_steps, weight * n_steps, weight * ageing)
        memory = FEW * track.calendar.patience
        own.weight = own.weight * memory / (memory + weight * ageing) + weight * n_steps
        own.usual += (amount - own.usual * weight) * n_steps / own.weight
    if has_changed:
        track.restart(slot, own.run_amount / own.run_exposure, own.run_exposure)
    elif was_first_turn_odd:
        track.seasons.replace_first_turn(slot, raw, own.usual, own.unit)
    return raw if has_changed or was_first_turn_odd else learnt
