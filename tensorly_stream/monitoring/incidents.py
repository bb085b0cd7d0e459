"""Makes incidents of flags, so that those with one cause are one.

1. The flags of one series, on one side, are a *spell* while they follow each other within half the patience.
2. A spell belongs to that of a total which it overlaps, or takes that one's place if it is most of its excess.
3. Of labels in different modes whose spells start together, the one with the largest excess stands for the rest.
4. Several spells that overlap, and have a label in common, are one of that label.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tensorly_stream.monitoring.constants import ALARM, FEW
from tensorly_stream.monitoring.delays import Overdue
from tensorly_stream.monitoring.distribution import shortfall, surprise, with_tail
from tensorly_stream.monitoring.flags import COUNTED, MIX, RATE, VALUE
from tensorly_stream.monitoring.learner import Learner
from tensorly_stream.monitoring.scorer import Scorer
from tensorly_stream.monitoring.series import ALL, FORGOTTEN

#: A spell with this share of a total's excess takes its place.
_MOST = 0.8


@dataclass
class Incident:
    #: An index for each mode, which may be `ALL`.
    indices: tuple[int, ...]
    #: 1 for more than expected, -1 for less, and 0 for other partners.
    side: int
    first_step: int
    last_step: int
    #: The highest score of all that it stands for, and the rest of its own strongest flag.
    score: float
    reason: int
    observed: float
    expected: float
    #: What all its flags have over the expected, where that adds up.
    excess: float

    def absorb(self, other: "Incident") -> None:
        self.score = max(self.score, other.score)
        self.first_step = min(self.first_step, other.first_step)
        self.last_step = max(self.last_step, other.last_step)


def incidents(scorer: Scorer, learner: Learner, overdue: Overdue | None) -> list[Incident]:
    """Return the incidents that the flags of a scorer and a learner make, the earliest first."""
    gap = scorer.calendar.patience // 2
    flags = _flags(scorer, learner)
    if overdue:
        is_to_come = overdue.is_affected[flags["series"]] & (flags["step"] >= overdue.step)
        flags = flags[~(is_to_come & (flags["observed"] < flags["expected"]))]
    spells = _spells(flags, scorer, gap)
    _join_totals(spells, gap)
    found = [incident for each in spells.values() for incident in each if incident.score > ALARM]
    return sorted(
        _join_labels(_join_modes(found)), key=lambda incident: (incident.first_step, -incident.score)
    )


def _flags(scorer: Scorer, learner: Learner) -> np.ndarray:
    """Return the flags of rows, of absences, of sums and of peers, by step."""
    parts = [scorer.flags.kept()]
    for name, track in learner.tracks().items():
        flags = track.flags.kept()
        is_short = flags["observed"] < flags["expected"]
        # Too many rows were flagged as they came, and so was a cell's large value.
        is_total = scorer.series.kinds[flags["series"]] > 0
        flags = flags[is_short | (name == "means") | (is_total & (name == "sums"))]
        if name == "rows":
            counts = flags["observed"], flags["expected"]
            dispersions = (surprise(*counts, 1.0, 0.0) / flags["score"]) ** 2
            flags["score"] = shortfall(*counts, dispersions)
        if name != "means":
            tails = np.array(
                [scorer.rates.tail(kind, scorer.n_ticks()) for kind in range(len(scorer.rates.tails))]
            )
            tails = tails[scorer.series.kinds[flags["series"]]] + scorer.values.tail(scorer.learner.means) * (
                flags["observed"] > flags["expected"]
            )
            flags["score"] = with_tail(flags["score"], tails)
            flags["reason"] = VALUE if name == "sums" else RATE
        parts.append(flags)
    flags = np.concatenate(parts)
    flags = flags[(flags["series"] >= 0) & (scorer.series.indices[flags["series"]] != FORGOTTEN).all(axis=1)]
    return flags[np.argsort(flags["step"], kind="stable")]


Spells = dict[tuple[tuple[int, ...], int], list[Incident]]


def _spells(flags: np.ndarray, scorer: Scorer, gap: float) -> Spells:
    spells: Spells = defaultdict(list)
    for flag, indices in zip(flags, map(tuple, scorer.series.indices[flags["series"]].tolist()), strict=True):
        step = int(flag["step"])
        score = float(flag["score"])
        reason = int(flag["reason"])
        observed = float(flag["observed"])
        expected = float(flag["expected"])
        side = 0 if reason == MIX else 1 if observed > expected else -1
        own = spells[indices, side]
        if not own or step - own[-1].last_step > gap:
            own.append(Incident(indices, side, step, step, 0.0, reason, observed, expected, 0.0))
        spell = own[-1]
        spell.last_step = step
        if reason in COUNTED:
            spell.excess += abs(observed - expected) * _size_of_row(scorer, flag["series"])
        elif reason == VALUE and not scorer.averages:
            spell.excess += abs(observed - expected)
        if score > spell.score:
            own[-1] = replace(spell, score=score, reason=reason, observed=observed, expected=expected)
    return spells


def _size_of_row(scorer: Scorer, position: int) -> float:
    """Return the magnitude of a usual value in a series, so that an excess of rows compares with one of sums."""
    if not scorer.has_values:
        return 1.0
    spreads = scorer.values.spreads
    own = spreads[position if spreads["count"][position] else 0]
    return float(max(abs(own["centre"]), own["spread"]))


def _totals_of(indices: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return the totals that a series counts in, the narrowest first."""
    labels = [
        tuple(own if at == mode else ALL for at, own in enumerate(indices)) for mode in range(len(indices))
    ]
    return [total for total in dict.fromkeys([*labels, (ALL,) * len(indices)]) if total != indices]


def _join_totals(spells: Spells, gap: float) -> None:
    """Take out the spells that others explain, from cells to labels."""
    for key in sorted(spells, key=lambda key: key[0].count(ALL)):
        indices, side = key
        for spell in spells[key].copy():
            wider = [
                other
                for total in _totals_of(indices)
                for other in spells.get((total, side), [])
                if other.first_step - gap <= spell.last_step and spell.first_step <= other.last_step + gap
            ]
            wider.sort(key=lambda other: (other.indices.count(ALL), -other.excess))
            if wider and not _is_most(spell, wider[0]):
                wider[0].absorb(spell)
                spells[key].remove(spell)
                continue
            for other in filter(partial(_is_most, spell), wider):
                spell.absorb(other)
                spells[other.indices, side].remove(other)


def _is_most(part: Incident, whole: Incident) -> bool:
    return part.excess > _MOST * whole.excess


def _join_modes(found: list[Incident]) -> list[Incident]:
    """Take out the labels whose excess is in the cells that they share with a label of another mode."""
    by_start: dict[tuple[int, int, bool], list[Incident]] = defaultdict(list)
    for incident in sorted(found, key=lambda each: -each.excess):
        modes = [index != ALL for index in incident.indices]
        is_label = sum(modes) == 1 < len(modes)
        leaders = by_start[incident.first_step, incident.side, is_label]
        if is_label and leaders and incident.excess and leaders[0].indices[modes.index(True)] == ALL:
            leaders[0].absorb(incident)
        else:
            leaders.append(incident)
    return [incident for leaders in by_start.values() for incident in leaders]


def _join_labels(found: list[Incident]) -> list[Incident]:
    """Join overlapping incidents that share a label, or that are labels of one stream."""
    for n_summed in range(len(found[0].indices) if found else 0):
        crowds: dict[tuple[tuple[int, ...], int], list[list[Incident]]] = defaultdict(list)
        for incident in sorted(found, key=lambda each: each.first_step):
            totals = _totals_of(incident.indices) if incident.indices.count(ALL) == n_summed else []
            for total in totals[:-1] or totals:
                own = crowds[total, incident.side]
                if not own or incident.first_step > max(each.last_step for each in own[-1]):
                    own.append([])
                own[-1].append(incident)
        joined: set[int] = set()
        ranked = [(total, crowd) for (total, _), own in crowds.items() for crowd in own]
        for total, crowd in sorted(ranked, key=lambda pair: -len(pair[1])):
            crowd = [incident for incident in crowd if id(incident) not in joined]
            if len(crowd) >= FEW:
                leader = replace(max(crowd, key=lambda each: each.score), indices=total)
                for incident in crowd:
                    leader.absorb(incident)
                joined.update(map(id, crowd))
                found.append(leader)
        found = [incident for incident in found if id(incident) not in joined]
    return found
