"""The forecasts and scores of counts in plain NumPy. It learns from the rows, and shares only the constants.

Times are numbers, in order, and the period is 1, so step s has the times in (s, s + 1]. The season is one cycle of a
whole number of steps below 64, or none. Every series exists from the start, and its sums fade in every step.
"""

import copy
from collections import Counter

import numpy as np

from tensorly_stream.monitoring.constants import (
    BURST_PARTS,
    DAMPING,
    DRIFT,
    FEW,
    FLAGGED_GROWTH,
    LIMIT,
    LITTLE,
    LONGEST_GAP,
    LONGEST_MEMORY,
    PATIENCE,
    PLACEHOLDER,
    POOL_MEMORY,
    PRIOR,
    ROW_MEMORY,
    SHORTEST_MEMORY,
    SLACK,
    SPANS,
    STEEPNESS,
    TAIL_SHARE,
    TAIL_STEP,
    TURNS,
    YOUNG_SHARE,
)

TINY = 1e-100
#: Of six plain levels and two with a trend, the plain one with the longest memory.
SLOWEST = 5
#: The regularities at which a series becomes regular, and thin again.
RIPE = 1.7
FADED = 0.4
#: Regular series of one kind are pooled by these shares of steps with rows.
ACTIVITIES = np.array([0.1, 0.3, 0.75])
#: The trust in a bin's profile and in its last turn, where there is no evidence.
FIRST_TRUST = np.array([0.5, 0.0])
#: The share of a step over which a burst is measured.
BURST_SPAN = 2 / BURST_PARTS


def deviation(amount, mean, dispersion):
    return 2 * (np.sqrt(amount / dispersion + 3 / 8) - np.sqrt(mean / dispersion + 3 / 8))


def amount_at(z, mean, dispersion):
    root = max(np.sqrt(mean / dispersion + 3 / 8) + z / 2, 0)
    return dispersion * max(root**2 - 3 / 8, 0)


def stability(now, before):
    return min(now, before) / max(now, before) if min(now, before) > 0 else 0.0


def median(*three):
    return sorted(three)[1]


def harmonic_mean(errors):
    return 1 / np.mean(1 / (errors + TINY), axis=-1, keepdims=True)


class Spans:
    """The lengths of time, in steps, that follow from the season."""

    def __init__(self, season):
        self.season = season
        self.cycle = season or 1
        self.memory = max(LONGEST_MEMORY, TURNS * self.cycle)
        self.error_memory = max(LONGEST_MEMORY / 2, 2 * self.cycle)
        self.patience = max(PATIENCE, round(self.cycle / 7))
        self.activity_memory = FEW * np.clip(self.cycle + 1, FEW, LONGEST_GAP)


class Bands:
    """How long each band has held its levels. All series share this."""

    def __init__(self):
        self.ages, self.trend_steps, self.horizons, self.n_steps = np.zeros((4, len(SPANS)))
        self.is_renewed = np.zeros(len(SPANS), bool)

    def age(self, n_steps, n_lived, fade):
        self.ages = np.where(self.is_renewed, 0, self.ages) + n_steps
        self.trend_steps = DAMPING * (np.where(self.is_renewed, 0, self.trend_steps) + 1)
        self.n_steps = fade * self.n_steps + n_steps
        self.horizons += (self.ages - self.horizons) * n_steps / self.n_steps
        self.is_renewed = self.ages >= np.minimum(SPANS, n_lived / 3)


class Levels:
    """Eight levels of one series. Errors, spreads and what is held have shape (bands, levels)."""

    def __init__(self, spans, level, weight, error):
        quick = np.geomspace(SHORTEST_MEMORY, LONGEST_MEMORY, 6)
        self.memories = np.append(np.geomspace(SHORTEST_MEMORY, spans.memory, 6), quick[1:3])
        self.slope_gains = np.append(np.zeros(6), 1 / quick[3:5])
        self.slopes = np.zeros(8)
        self.errors = np.full((len(SPANS), 8), error)
        self.spreads = np.zeros((len(SPANS), 8))
        self.restart(level, weight, kept_slope=0, kept_error=1)

    def restart(self, level, weight, kept_slope, kept_error):
        self.levels = np.full(8, level)
        self.weights = np.minimum(self.memories, weight)
        self.slopes *= kept_slope
        self.errors *= kept_error
        self.spreads *= kept_error
        self.held_levels = np.tile(self.levels, (len(SPANS), 1))
        self.held_slopes = np.tile(self.slopes, (len(SPANS), 1))

    def judge(self, bands, amount, index, n_steps, fade):
        held = self.held_levels + self.held_slopes * bands.trend_steps[:, None]
        self.errors = fade * self.errors + n_steps * (held * index - amount) ** 2
        self.spreads = fade * self.spreads + n_steps * ((held - held[:, [SLOWEST]]) * index) ** 2

    def learn(self, amount, exposure, ageing):
        self.weights = self.weights * self.memories / (self.memories + ageing) + exposure
        self.levels += self.slopes * min(ageing, 1)
        changes = (amount - self.levels * exposure) / self.weights
        self.levels += changes
        if self.weights[SLOWEST] > exposure:  # The first amount is no change.
            self.slopes += changes * self.slope_gains

    def hold(self, bands):
        self.held_levels[bands.is_renewed] = self.levels
        self.held_slopes[bands.is_renewed] = self.slopes

    def evidence(self):
        """Return the errors and the spreads, on a scale on which series can be pooled."""
        scale = np.maximum(harmonic_mean(self.errors), self.errors[:, [SLOWEST]])
        return np.minimum(np.array([self.errors, self.spreads]) / scale, 1 / LITTLE)

    def mixed(self, pool_errors, pool_spreads):
        """Return, by band, the mix's level, its slope and its summed error."""

        def shrunk(errors, spreads):
            return (1 - trusts) * errors[:, [SLOWEST]] + trusts * errors - trusts * (1 - trusts) * spreads

        scale = harmonic_mean(self.errors) / harmonic_mean(pool_errors)
        errors = self.errors + scale * pool_errors
        spreads = self.spreads + scale * pool_spreads
        trusts = np.clip(
            0.5 + 0.5 * (errors[:, [SLOWEST]] - errors) / (spreads + SLACK * errors[:, [SLOWEST]] + TINY),
            0,
            1,
        )
        least = np.maximum(shrunk(errors, spreads), 0) + TINY
        weights = (least.min(axis=1, keepdims=True) / least) ** 2**STEEPNESS
        weights /= weights.sum(axis=1, keepdims=True)
        level = self.levels[SLOWEST] + (weights * trusts) @ (self.levels - self.levels[SLOWEST])
        error = np.sum(weights * shrunk(self.errors, self.spreads), axis=1)
        return level, (weights * trusts) @ self.slopes, np.maximum(error, 0)


class Season:
    """One series' bins, and its trust in two estimates of an index: a bin's profile, and its last turn."""

    def __init__(self, spans, trusts):
        self.spans = spans
        self.profiles, self.evidence, self.last_ratios, self.raw, self.learnt, self.means = np.zeros(
            (6, spans.cycle)
        )
        self.is_seen = np.zeros(spans.cycle, bool)
        self.n_lived = 0
        self.trusts = trusts.copy()
        self.products, self.moves, self.residuals, self.n_steps = np.zeros((4, 2))

    def index(self, step, start):
        """Return the index, and for each estimate the index before it and the way from there."""
        at = step % self.spans.cycle
        index = start
        ways = []
        for trust, estimate in zip(self.trusts, (self.profiles[at], self.last_ratios[at]), strict=True):
            way = estimate - index if self.evidence[at] else 0.0
            ways.append((index, way))
            index += trust * way
        return index, ways

    def is_in_second_turn(self):
        return self.spans.cycle <= self.n_lived < 2 * self.spans.cycle

    def replace_first_turn(self, step, ratio):
        self.profiles[step % self.spans.cycle] = self.last_ratios[step % self.spans.cycle] = ratio

    def learn_trust(self, step, ways, raw, learnt, ageing, pool):
        at = step % self.spans.cycle
        mean = self.learnt.mean()
        weight = ageing * stability(mean, self.means[at]) ** 4
        ratio = median(raw, learnt, self.raw[at]) / mean if weight else 0.0
        fade = self.spans.memory / (self.spans.memory + 2 * weight)
        for stage, (start, way) in enumerate(ways):
            if not way:
                continue
            miss = ratio - start
            residual = miss - self.trusts[stage] * way
            self.products[stage] = fade * self.products[stage] + weight * way * miss
            self.moves[stage] = fade * self.moves[stage] + weight * way**2
            self.residuals[stage] = fade * self.residuals[stage] + weight * residual**2
            self.n_steps[stage] = fade * self.n_steps[stage] + weight
            prior = PRIOR * self.residuals[stage] / (self.n_steps[stage] + PRIOR)
            if (whole := self.moves[stage] + prior) > TINY:
                self.trusts[stage] = median(0, (self.products[stage] + prior * pool.trusts[stage]) / whole, 1)
                pool.products[stage] += self.products[stage] / whole
                pool.moves[stage] += self.moves[stage] / whole

    def record(self, step, raw, learnt):
        cycle = self.spans.cycle
        at = step % cycle
        believed = median(self.raw[at], self.learnt[at], raw)
        if self.is_in_second_turn() and believed != self.learnt[at] and self.evidence[at]:
            self.profiles[at] = self.last_ratios[at] = believed / self.means[at]
        first = raw if raw <= PLACEHOLDER * learnt else learnt
        self.learnt[at] = median(raw, learnt, self.raw[at]) if self.n_lived >= cycle else first
        self.raw[at] = raw
        self.is_seen[at] = True
        self.n_lived += 1
        mean = self.learnt.mean()
        if mean > 0:
            miss = self.learnt[at] / mean - self.last_ratios[at]
            self.last_ratios[at] += stability(mean, self.means[at]) * miss
        if self.n_lived == cycle:
            for each in range(cycle):
                self.teach(each, mean)
        elif self.n_lived > cycle * 3 // 2:
            self.teach((at - cycle // 2) % cycle, mean)

    def teach(self, at, mean):
        if self.is_seen[at] and mean > 0:
            ratio = self.learnt[at] / mean
            weight = stability(mean, self.means[at]) ** 4
            if not self.evidence[at]:
                weight = 0.5
                self.last_ratios[at] = ratio
            self.evidence[at] = min(self.evidence[at] + weight, TURNS)
            self.profiles[at] += weight / self.evidence[at] * (ratio - self.profiles[at])
        self.means[at] = mean


class TrustPool:
    def __init__(self):
        self.trusts, self.products, self.moves = np.zeros((3, 2))

    def renew(self):
        self.trusts = np.clip((self.products + 0.1 * FIRST_TRUST) / (self.moves + 0.1), 0, 1)
        self.products, self.moves = np.zeros((2, 2))


class Regular:
    """A series with levels and a season of its own."""

    def __init__(self, spans, level, weight, dispersion, activity, trusts):
        self.spans = spans
        self.usual = self.former = level
        self.doubt = 0.0
        self.weight = weight
        self.activity = activity
        self.tier = len(ACTIVITIES)
        self.cusum = self.run = self.run_amount = self.run_exposure = 0.0
        n_steps = FEW * max(dispersion / level, 1) if level else 0.0
        self.squares = n_steps * dispersion * level
        self.noise = n_steps * self.noise_at(level)
        self.levels = Levels(spans, level, weight, self.squares)
        self.season = Season(spans, trusts)

    def noise_at(self, due):
        size = due + LITTLE * self.usual
        return size * np.sqrt(size + 1)

    def dispersion(self, due):
        scale = self.squares / self.noise if self.noise else 0.0
        return max(scale * np.sqrt(due + LITTLE * self.usual + 1), 1)

    def follow(self, z, amount, exposure, n_steps, gain):
        """Add some steps to the run beyond the limit, and to the cumulative sum."""
        is_beyond = abs(z) >= LIMIT
        if z * self.cusum < 0 and (is_beyond or abs(z) > abs(self.cusum)):
            self.cusum = self.run = 0.0
        if not self.run and (is_beyond or not self.cusum):
            self.run_amount = self.run_exposure = 0.0
        self.run = self.run + n_steps if is_beyond else 0.0
        self.run_amount += amount
        self.run_exposure += exposure
        side = np.copysign(1, self.cusum or z)
        self.cusum = side * max(
            abs(self.cusum) + (side * z - DRIFT) * gain * PATIENCE / self.spans.patience, 0
        )

    def has_changed(self):
        return abs(self.cusum) >= (PATIENCE - 0.5) * (LIMIT - DRIFT)

    def restart(self, level, weight):
        kept_slope = stability(level, self.usual) ** 4
        if self.doubt <= 0:  # For a while, rows are still judged by the former level.
            self.former = self.usual
            self.doubt = 2 * self.spans.patience + 1 - self.run if self.run else 0.0
        self.usual = level
        self.weight = weight
        self.cusum = self.run = 0.0
        noise = FEW * self.spans.patience * self.noise_at(level)
        kept = noise / self.noise if noise * self.noise > 0 else 1.0
        self.noise *= kept
        self.squares *= kept
        self.levels.restart(level, weight, kept_slope, kept)

    def learn(self, bands, amount, index, n_steps, fade):
        """Learn an amount per step that is within the limit, or the first of a run."""
        due = self.usual * index
        index = max(index, SLACK)
        ageing = index * min(n_steps, 1)
        if self.weight:
            square = n_steps * (amount - due) ** 2
            if self.run:
                square = min(square, FLAGGED_GROWTH * self.squares + n_steps * self.dispersion(due) * due)
            self.squares = fade * self.squares + square
            self.noise = fade * self.noise + n_steps * self.noise_at(due)
            self.levels.judge(bands, amount, index, n_steps, fade)
        self.levels.learn(amount * n_steps, index * n_steps, ageing)
        memory = FEW * self.spans.patience
        self.weight = self.weight * memory / (memory + ageing) + index * n_steps
        self.usual += (amount - self.usual * index) * n_steps / self.weight

    def forecast(self, mixed, bands, horizon, index):
        """Return the mean and the variance, some steps ahead."""
        levels, slopes, errors = mixed
        knots = np.log(np.maximum(bands.horizons, 1)) + SLACK * np.arange(len(SPANS))
        trend_steps = np.sum(DAMPING ** np.arange(1, horizon + 1))
        level = np.interp(np.log(horizon), knots, levels + trend_steps * slopes)
        lasted = max(self.run - 1, 0)
        lasting = lasted / (lasted + horizon)
        episode = self.run_amount / self.run_exposure - level if lasted else 0.0
        mean = max(level + lasting * episode, 0) * index

        logs = np.log(np.maximum.accumulate(errors / self.noise) + TINY)
        power = min((logs[-1] - logs[0]) / max(knots[-1] - knots[0], 1), 1)
        scale = np.exp(np.interp(np.log(horizon), knots, logs) + power * max(np.log(horizon) - knots[-1], 0))
        poisson = mean * min(LIMIT * errors[0] / self.noise * np.sqrt(self.usual + 1), 1)
        return mean, max(scale * self.noise_at(mean), poisson) + lasting * (1 - lasting) * (
            episode * index
        ) ** 2


class Twin:
    """All series of a table of cells. A series is named by its indices, with None for a mode that it sums over.

    `events` counts what has happened, so that a test can tell which mechanisms a stream has reached.
    """

    def __init__(self, shape, season=None):
        self.shape = shape
        self.spans = Spans(season)
        self.cells = list(np.ndindex(shape))
        stream = (None,) * len(shape)
        names = dict.fromkeys([stream, *(name for cell in self.cells for name in self.series_of(cell))])
        self.positions = {name: position for position, name in enumerate(names)}
        self.kinds = [tuple(index is None for index in name) for name in names]
        # Faded sums by series, and how far they have faded since the series last had rows.
        self.mass, self.mass_before, self.squares, self.faded = np.zeros((4, len(names)))
        # By series: its steps with rows, the tick of the latest, and its regularity then.
        self.steps_with_rows = [set() for _ in names]
        self.last_tick, self.regularity = np.zeros((2, len(names)))
        #: By kind: the faded sums of the thin series' amounts, steps with rows, and squared errors.
        self.thin_pools = {kind: np.zeros(3) for kind in self.kinds}
        self.trust_pools = {
            (kind, tier): TrustPool() for kind in self.kinds for tier in range(len(ACTIVITIES) + 1)
        }
        self.bands = Bands()
        self.regulars = {}
        self.step = None
        self.n_steps = self.n_ticks = 0
        self.events = Counter()
        self.promote(0, 0.0, 0.0, 0.0)

    @staticmethod
    def series_of(cell):
        """Return the names of a cell, of its labels, and of the stream. With one mode, the cell is its label."""
        modes = range(len(cell))
        labels = [tuple(cell[each] if each == mode else None for each in modes) for mode in modes]
        return list(dict.fromkeys([cell, *labels, (None,) * len(cell)]))

    def learn(self, times, indices):
        """Learn the rows of some whole steps. `indices` has shape (rows, modes)."""
        steps = np.ceil(times).astype(int) - 1
        for step in np.unique(steps):
            counts = Counter({0: 0})  # The stream comes first, and the others in the order of their rows.
            for cell, count in Counter(map(tuple, indices[steps == step].tolist())).items():
                counts.update({self.positions[name]: count for name in self.series_of(cell)})
            if self.step is None:
                self.step = step
                exposure = step + 1 - times[0]
            else:
                self.learn_silence(step)
                exposure = 1.0
            self.learn_shares(self.sweep(counts, exposure, 1))
            self.step += 1

    def learn_silence(self, until):
        """Learn a season of it at most. With no season, as many steps are learnt at once as are no outage."""
        start = self.step
        stream = self.regulars[0]
        n_due = 0.0
        while self.step < until and self.step - start <= (self.spans.season or np.inf):
            is_taught = n_due < LIMIT**2 or self.step - start < self.spans.patience
            due = stream.usual * self.stream_index(self.step)
            rate = due / stream.dispersion(due)
            n_steps = 1 if self.spans.season else until - self.step
            if is_taught and rate:
                n_steps = int(min(n_steps, max(np.ceil((LIMIT**2 - n_due) / rate), 1)))
            self.events["silence" if is_taught else "outage"] += 1
            self.sweep(Counter(), n_steps, n_steps, is_taught)
            n_due += rate * n_steps
            self.step += n_steps
        self.step = until

    def stream_index(self, step):
        return self.regulars[0].season.index(step, 1.0)[0]

    def index(self, position, step, stream_index):
        """Return a regular series' index, the ways to it, and its index without the season of a single turn."""
        season = self.regulars[position].season
        start = stream_index if position else 1.0
        index, ways = season.index(step, start)
        if not season.is_in_second_turn():
            return index, ways, index
        return index, ways, 1.0 if self.regulars[0].season.is_in_second_turn() else start

    def sweep(self, counts, exposure, n_passed, is_taught=True):
        """Teach the regular series. Return the counts as they were learnt."""
        spans = self.spans
        ageing = min(exposure, 1)
        error_memory = min(spans.error_memory, FEW + YOUNG_SHARE * self.n_steps)
        fade = error_memory / (error_memory + ageing)
        self.n_steps += n_passed
        self.bands.age(ageing, self.n_steps, fade)
        for pool in self.trust_pools.values():
            pool.renew()
        stream_index = self.stream_index(self.step)
        amounts = dict(counts)
        for position, own in list(self.regulars.items()):
            index, ways, plain = self.index(position, self.step, stream_index)
            raw = counts[position] / exposure
            due = own.usual * index
            z = deviation(raw, due, own.dispersion(due)) if self.n_steps > max(spans.cycle, FEW) else 0.0
            plain *= own.usual
            was_first_turn_odd = abs(z) > LIMIT and abs(raw - plain) < abs(due - plain)
            learnt = raw
            if abs(z) > LIMIT:
                self.events["bound"] += 1
                z = np.copysign(LIMIT, z)
                learnt = amount_at(z, due, own.dispersion(due))
            if is_taught:
                pool = self.trust_pools[self.kinds[position], own.tier]
                own.season.learn_trust(self.step, ways, raw, learnt, ageing, pool)
            # A silence of the whole stream is never a lasting change.
            gain = np.clip(index, SLACK, 1) if counts else 0.0
            own.follow(z, counts[position], max(index, SLACK) * exposure, exposure, gain)
            if is_taught and own.run <= exposure:
                own.learn(self.bands, learnt, index, exposure, fade)
            if own.has_changed():
                self.events["restart"] += 1
                own.restart(own.run_amount / own.run_exposure, own.run_exposure)
                learnt = raw
            elif was_first_turn_odd:
                self.events["first turn"] += 1
                own.season.replace_first_turn(self.step, raw / own.usual)
                learnt = raw
            own.levels.hold(self.bands)
            if spans.season and exposure == 1:
                own.season.record(self.step, raw, learnt)
                if own.season.n_lived == spans.season:
                    own.restart(own.season.learnt.mean(), spans.season)
            own.doubt = max(own.doubt - n_passed, 0)
            if position in counts:
                amounts[position] = learnt * exposure
            if counts:
                own.activity += (position in counts) - own.activity / (spans.activity_memory + 0.5)
                own.tier = np.sum(own.activity > ACTIVITIES * spans.activity_memory)
                is_kept = position in counts or (own.activity >= FADED and own.season.trusts[0] > 0.5)
                if self.regularity_now(position) < FADED and not is_kept:
                    self.demote(position)
        return amounts

    def promote(self, position, level, weight, dispersion):
        self.regularity[position] = max(self.regularity[position], 1)
        trusts = self.trust_pools[self.kinds[position], len(ACTIVITIES)].trusts
        self.regulars[position] = Regular(
            self.spans, level, weight, dispersion, self.regularity[position], trusts
        )

    def demote(self, position):
        self.events["demotion"] += 1
        mass = self.regulars.pop(position).usual / self.regulars[0].usual * self.mass[0]
        self.squares[position] *= min(mass / self.mass[position], 1) if self.mass[position] else 1
        self.mass[position] = mass
        self.regularity[position] = 0.0

    def regularity_now(self, position):
        waited = self.n_ticks - self.last_tick[position]
        return self.regularity[position] / (1 + waited / (2 * self.spans.activity_memory)) ** 2

    def thin_dispersion(self, position):
        """A series' own sums weigh against those of its kind as they did when it last had rows."""
        mass, n_active, squares = self.thin_pools[self.kinds[position]]
        prior = FEW / n_active * (self.faded[position] or 1) if n_active else 0.0
        weight = self.mass[position] + prior * mass
        return max((self.squares[position] + prior * squares) / weight, 1) if weight else 1.0

    def learn_shares(self, amounts):
        self.n_ticks += 1
        fade = np.exp(-2 / self.spans.memory)
        for sums in self.mass, self.mass_before, self.squares, self.faded:
            sums *= fade
        for pool in self.thin_pools.values():
            pool *= fade / (1 + pool[1] / ROW_MEMORY)
        mass_before = self.mass[0]
        for position, amount in amounts.items():
            if not self.faded[position]:
                self.mass_before[position] = mass_before
            if position in self.regulars:
                self.add_share(position, amount, self.regulars[position].dispersion(amount) * amount)
            else:
                due = self.mass[position] / mass_before * amounts[0] if mass_before else amount
                self.learn_thin(position, amount, due)

    def add_share(self, position, amount, square):
        self.mass[position] += amount
        self.squares[position] += square
        self.faded[position] = 1.0
        # Rows repeat if the series also had some in the tick before, or a cycle before.
        steps = self.steps_with_rows[position]
        follows = steps and self.last_tick[position] == self.n_ticks - 1
        repeats = follows or self.step - self.spans.cycle in steps
        regularity = self.regularity_now(position)
        self.regularity[position] = regularity + 1 if repeats else regularity / 2
        self.last_tick[position] = self.n_ticks
        steps.add(self.step)

    def learn_thin(self, position, raw, due):
        pool = self.thin_pools[self.kinds[position]]
        dispersion = self.thin_dispersion(position)
        amount = min(raw, amount_at(LIMIT, due, dispersion)) if pool[1] > FEW else raw
        is_beyond = amount < raw
        square = (1 + FLAGGED_GROWTH) * dispersion * amount if is_beyond else (amount - due) ** 2
        self.add_share(position, amount, square)
        if self.n_ticks > 1:
            pool += amount, 1, square
        usual = self.regulars[0].usual
        if is_beyond:
            self.events["thin flood"] += 1
            self.promote(
                position, self.mass[position] / self.mass[0] * usual, self.mass[0] / usual, dispersion
            )
            self.regulars[position].follow(LIMIT, raw, max(self.stream_index(self.step), LITTLE), 1, 1)
        elif self.regularity[position] >= RIPE:
            self.events["promotion"] += 1
            lived = self.mass[0] - self.mass_before[position]
            level = self.mass[position] / lived * usual
            self.promote(position, level, lived / usual, self.thin_dispersion(position))

    def forecast(self, now, n_steps):
        """Return the cells' means and variances in the steps after a whole time, in shape (2, n_steps, *shape)."""
        twin = copy.deepcopy(self)
        twin.learn_silence(now)
        pools = {}
        for position, own in twin.regulars.items():
            pools.setdefault((self.kinds[position], own.tier), []).append(own.levels.evidence())
        mixes = {
            position: own.levels.mixed(*np.mean(pools[self.kinds[position], own.tier], axis=0))
            for position, own in twin.regulars.items()
        }
        return np.stack([twin.moments(mixes, horizon) for horizon in range(1, n_steps + 1)], axis=1)

    def moments(self, mixes, horizon):
        step = self.step + horizon - 1
        regular = {}
        for position, own in self.regulars.items():
            index, _ = own.season.index(step, self.stream_index(step) if position else 1.0)
            regular[position] = own.forecast(mixes[position], self.bands, horizon, index)
        cells, *totals = np.transpose(
            [[self.positions[name] for name in self.series_of(cell)] for cell in self.cells]
        )
        shares = self.mass / self.mass[0]
        for labels in totals[:-1]:  # The cells of a thin label have no more than it has.
            sums = np.bincount(labels, self.mass[cells])[labels]
            is_over = (sums > self.mass[labels]) & ~np.isin(labels, list(regular))
            shares[cells[is_over]] *= self.mass[labels][is_over] / sums[is_over]
        means = shares * regular[0][0]
        variances = means * [self.thin_dispersion(position) for position in range(len(means))]
        means[list(regular)], variances[list(regular)] = np.transpose(list(regular.values()))

        # Raking scales the cells to the regular labels of each mode in turn, and then to the stream.
        raked = means[cells]
        for owners in 3 * totals:
            sums = np.bincount(owners, raked)[owners]
            is_target = (sums > 0) & np.isin(owners, list(regular))
            raked = raked * np.divide(means[owners], sums, out=np.ones(len(sums)), where=is_target)
        scales = np.divide(raked, means[cells], out=np.ones(len(raked)), where=means[cells] > 0)
        doubt_of_a_start = (raked / (2 * self.n_ticks**2)) ** 2
        return np.reshape([raked, variances[cells] * scales + doubt_of_a_start], (2, *self.shape))


def interval(mean, variance):
    """Return the ends of the interval that holds a count 90% of the time."""
    dispersion = variance / mean if mean else np.inf
    if mean < 0.05 * dispersion:
        return 0.0, max(round(mean), mean)
    lower, upper = (amount_at(z, mean - dispersion / 4, dispersion) for z in (-1.6448536, 1.6448536))
    return min(np.ceil(lower), np.floor(mean)), max(np.floor(upper), round(mean), mean)


class Visit:
    """One series in the open step: what it usually has, and its rows so far."""

    def __init__(self, usual, leeway, dispersion, bunching, tail):
        self.usual = usual
        self.leeway = leeway
        self.dispersion = dispersion
        self.bunching = bunching
        self.tail = tail + 3 * LITTLE * (dispersion - 1) / (dispersion + usual)
        self.count = self.explained = self.withdrawn = self.burst = self.largest_burst = self.gap = 0
        self.time = None

    def add(self, time, burst):
        self.gap = time - self.time if self.count else 0.0
        self.time = time
        self.count += 1
        self.burst = burst
        self.largest_burst = max(self.largest_burst, min(burst, self.count))

    def distance(self):
        """Return how many standard deviations its rate or its latest burst is above the usual."""
        burst = (self.burst - self.explained) * (1 - self.gap / BURST_SPAN)
        is_burst = burst > self.usual * self.bunching + 1
        by_burst = self.surprise(burst, self.bunching, BURST_SPAN) if is_burst else 0.0
        return max(self.surprise(self.count - self.explained, 1, 1), by_burst)

    def surprise(self, count, share, span):
        usual = share * self.usual
        dispersion = max(self.dispersion * np.sqrt((usual + LITTLE) / (self.usual + LITTLE)), 1)
        mean = usual + share * self.leeway + LITTLE * span * dispersion
        return (
            np.sqrt(2 * (count * np.log(count / mean) - count + mean) / dispersion) if count > mean else 0.0
        )

    def score(self, distance):
        return np.arcsinh(np.sqrt(self.tail) * distance) / np.sqrt(self.tail)


class Scorer:
    """Scores the rows of a stream with one mode by the rates and bursts of their cells and of the stream."""

    def __init__(self, n_cells, season=None):
        self.twin = Twin((n_cells,), season)
        self.tails = dict.fromkeys(self.twin.kinds, 0.0)
        # Faded sums of the further rows in the largest burst of a step, and in the whole step.
        self.bunching = np.zeros((len(self.twin.kinds), 2))
        self.shared_bunching = {kind: np.zeros(2) for kind in self.tails}
        #: Rows by series and part of a step, and the cells and steps with a score beyond the limit.
        self.in_part = Counter()
        self.flagged = set()

    def scores(self, times, indices):
        steps = np.ceil(times).astype(int) - 1
        found = []
        for step in np.unique(steps):
            rows = steps == step
            if found:
                self.twin.learn_silence(step)
            visits = {}
            n_flagged = Counter()
            for time, (index,) in zip(times[rows], indices[rows], strict=True):
                cell = self.twin.positions[index,]
                score, kind = self.take(visits, cell, step, time)
                found.append(score if time >= times[0] + 1 else np.nan)
                if found[-1] > LIMIT:
                    n_flagged[kind] += not self.flagged & {(cell, step - 1), (cell, step)}
                    self.flagged.add((cell, step))
            self.close(visits, n_flagged)
            self.twin.learn(times[rows], indices[rows])
        return np.array(found)

    def take(self, visits, cell, step, time):
        """Return a row's score, and the kind of series that gives it."""
        part = int(time * BURST_PARTS)
        for position in 0, cell:
            if position not in visits:
                visits[position] = self.begin(position, step)
            self.in_part[position, part] += 1
            visits[position].add(time, self.in_part[position, part] + self.in_part[position, part - 1])
        own = visits[cell]
        stream = visits[0]
        distance = own.distance()
        by_stream = 0.0
        if distance > LIMIT:  # The cell's excess explains as much of the stream's.
            more = max(own.count - own.usual - own.withdrawn, 0)
            own.withdrawn += more
            stream.explained += more
        elif own.count > own.usual:
            by_stream = stream.score(stream.distance())
        return max((own.score(distance), self.twin.kinds[cell]), (by_stream, self.twin.kinds[0]))

    def usual(self, position, step):
        """Return the usual count, and how much of it rests on a single turn."""
        twin = self.twin
        if own := twin.regulars.get(position):
            index, _, plain = twin.index(position, step, twin.stream_index(step))
            return (own.former if own.doubt else own.usual) * np.array([index, abs(plain - index)])
        return twin.mass[position] / (twin.mass[0] or 1) * self.usual(0, step) if position else np.zeros(2)

    def begin(self, position, step):
        kind = self.twin.kinds[position]
        usual, leeway = self.usual(position, step)
        dispersion = self.twin.thin_dispersion(position)
        if own := self.twin.regulars.get(position):
            found = own.dispersion(usual)
            dispersion = found + max(dispersion - found, 0) * dispersion / (dispersion + own.usual)
        in_burst, in_step = self.shared_bunching[kind]
        shared = (in_burst + BURST_SPAN) / (in_step + 1)
        in_burst, in_step = self.bunching[position]
        bunching = (in_burst + FEW * shared) / (in_step + FEW)
        n_ticks = max(self.twin.n_ticks, 1)
        return Visit(usual, leeway, dispersion, bunching, self.tails[kind] + 1 / n_ticks + (2 / n_ticks) ** 4)

    def close(self, visits, n_flagged):
        for position, visit in visits.items():
            if visit.count > 1:
                further = np.array([visit.largest_burst - 1, visit.count - 1]) / visit.count
                shared = self.shared_bunching[self.twin.kinds[position]]
                shared += further - shared / POOL_MEMORY
                self.bunching[position] += further - self.bunching[position] / LONGEST_MEMORY
        due = TAIL_SHARE * (len(visits) - 1)
        for kind, tail in self.tails.items():
            change = TAIL_STEP * min((n_flagged[kind] - due) / max(due, 1), 2)
            self.tails[kind] = median(0, tail + change * (tail + LITTLE / 2), 1)
