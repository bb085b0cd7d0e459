"""What the other cells imply for one cell's reading.

Each regular cell keeps a long history of its sound readings. Its *peers* are the cells that go with it most closely
there. It and they are taken to follow a multivariate Student distribution, with the means m and the covariances C of
that history. Given the readings x of the k peers that have one,

    implied = m_own + C_own,peers @ inv(C_peers) @ (x - m_peers),
    spread**2 = (C_own - C_own,peers @ inv(C_peers) @ C_peers,own) * (1 + D) / (1 + k),

where D is the squared Mahalanobis distance of x. So the spread widens where the peers are unlike their own past, as
when one of them is faulty or all have moved together.
"""

import math
from typing import Annotated

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import kernel
from tensorly_stream._compiled.lanes import LANES, aligned_zeros, load, splat, store, total
from tensorly_stream._compiled.state import Floats, Matrix, Record, State, compiled, expanded
from tensorly_stream._core.limits import MAX_VALUE, MIN_SCALE
from tensorly_stream.monitoring.constants import FEW, SLACK, SUSPECT

#: A cell and its peers fill the lanes of one vector, and the cell has the last.
N_PEERS = _OWN = LANES - 1
N_SAMPLES = 256
#: A cell chooses its peers anew each time that it has this many more samples.
_ROUND = 32
#: Over its n-th round, a cell looks at an n-th of this many further cells, and at `_ROUND` at least.
_FIRST_CANDIDATES = 256
#: The fewest samples for a regression.
_LEAST_SAMPLES = 16
#: `Panel.work` has a row for each lane, and then these. `imply` has the readings less their means in the first, and
#: `measure` what the peers say together and how many of them do.
_DEVIATIONS = _CONSENSUS = LANES
_COUNTS = LANES + 1


class Member(Record):
    """A cell of the panel."""

    #: How many cells have had its slot, itself included.
    generation: int
    #: What its history is measured from.
    origin: float
    n_samples: int
    #: The other slots that it has looked at.
    n_tried: int


class Peer(Record):
    """Another cell, as one cell sees it over the samples that both have."""

    #: Its slot, or 0 for none, and its `Member.generation`.
    slot: int
    generation: int
    #: The share of the cell's variance that it alone leaves unexplained.
    unexplained: float
    #: Its mean and the cell's, from their origins, and how far the cell moves when it moves by 1.
    mean: float
    own_mean: float
    slope: float


class Panel(State):
    """The histories and the peers of the regular cells, by slot."""

    #: The most steps between two samples. A young panel takes them more often.
    stride: int
    n_taken: int
    members: Annotated[np.ndarray, Member.table()]
    #: Shape (slots, N_SAMPLES): readings less the origin, and 1 where there is one. Otherwise both are 0.
    history: Matrix
    is_sampled: Matrix
    #: Shape (slots, N_PEERS), the closest first.
    peers: Annotated[np.ndarray, Peer.table(2)]
    #: Of a cell and its peers, in shapes (slots, LANES) and (slots, LANES * LANES). An unused peer has zeros.
    means: Matrix
    covariances: Matrix

    #: By slot, what `imply` goes by: a reading, or NaN.
    readings: Floats
    #: Set by `imply`.
    implied: float
    spread: float
    work: Matrix
    candidates: Annotated[np.ndarray, Peer.table()]

    def __init__(self, capacity: int, season: float) -> None:
        self.stride = max(int(2 * season) // N_SAMPLES, 1)
        self.members = Member.zeros(capacity)
        self.history = aligned_zeros((capacity, N_SAMPLES))
        self.is_sampled = aligned_zeros((capacity, N_SAMPLES))
        self.peers = Peer.zeros(capacity, N_PEERS)
        self.means = aligned_zeros((capacity, LANES))
        self.covariances = aligned_zeros((capacity, LANES * LANES))
        self.readings = np.zeros(capacity)
        self.work = aligned_zeros((LANES + 2, N_SAMPLES))
        self.candidates = Peer.zeros(N_PEERS + 2)

    @expanded
    def start(self, slot: int, level: float) -> None:
        """Clear a slot for a new cell."""
        for column in range(0, N_SAMPLES, LANES):
            store(self.history, slot, column, splat(0.0, LANES))
            store(self.is_sampled, slot, column, splat(0.0, LANES))
        for peer in self.peers[slot]:
            peer.slot = 0
        member = self.members[slot]
        member.generation += 1
        member.origin = level
        member.n_samples = member.n_tried = 0

    @compiled
    def imply(self, slot: int) -> int:
        """Set `implied` and `spread` by Gaussian elimination of the peers that have `readings`. Return their number."""
        if not self.peers[slot, 1].slot:
            return 0
        work = self.work
        for lane in range(LANES):
            store(work, lane, 0, load(self.covariances, slot, lane * LANES, LANES))
        store(work, _DEVIATIONS, 0, splat(0.0, LANES))
        n_read = 0
        distance = 0.0
        for lane in range(N_PEERS):
            keep_rolled()
            peer = self.peers[slot, lane]
            reading = self.readings[peer.slot]
            variance = work[lane, lane]
            is_copy = variance <= SLACK * self.covariances[slot, lane * LANES + lane] + MIN_SCALE**2
            if not self.is_current(peer) or math.isnan(reading) or is_copy:
                continue
            news = reading - self.means[slot, lane] - work[_DEVIATIONS, lane]
            slopes = load(work, lane, 0, LANES) * (1.0 / variance)
            store(work, _DEVIATIONS, 0, load(work, _DEVIATIONS, 0, LANES) + slopes * news)
            for later in range(lane + 1, LANES):
                store(work, later, 0, load(work, later, 0, LANES) - slopes * work[lane, later])
            distance += min(abs(news) / math.sqrt(variance), MAX_VALUE) ** 2
            n_read += 1
        self.implied = min(max(self.means[slot, _OWN] + work[_DEVIATIONS, _OWN], -MAX_VALUE), MAX_VALUE)
        left = max(work[_OWN, _OWN], SLACK * self.covariances[slot, LANES * LANES - 1])
        self.spread = math.sqrt(left) * math.sqrt((1.0 + distance) / (1.0 + n_read))
        return n_read

    @compiled
    def is_suspect(self, slot: int) -> bool:
        """Tell whether a cell's reading is far from what most of its peers say, one by one.

        Unlike `imply`, this is not misled by several peers that are wrong together. A peer's vote counts by its
        precision, but for no more than that of the second closest, since the closest may be a copy.
        """
        gaps = self.work[_DEVIATIONS]
        votes = self.work[_COUNTS]
        reading = self.readings[slot] - self.members[slot].origin
        n_read = 0
        unexplained = 0.0
        for peer in self.peers[slot]:
            keep_rolled()
            other = self.readings[peer.slot] - self.members[peer.slot].origin
            if self.is_current(peer) and not math.isnan(other):
                gaps[n_read] = reading - peer.own_mean - peer.slope * (other - peer.mean)
                unexplained = max(peer.unexplained, self.peers[slot, 1].unexplained)
                votes[n_read] = 1.0 / unexplained
                n_read += 1
        # They must be far off on one side, by the measure of the least close.
        bar = SUSPECT * math.sqrt(unexplained * self.covariances[slot, LANES * LANES - 1])
        n_votes = n_above = n_below = 0.0
        for at in range(n_read):
            keep_rolled()
            n_votes += votes[at]
            n_above += votes[at] * (gaps[at] > bar)
            n_below += votes[at] * (gaps[at] < -bar)
        return n_read >= FEW and 2.0 * max(n_above, n_below) > n_votes

    @expanded
    def is_current(self, peer: Peer) -> bool:
        return peer.slot != 0 and self.members[peer.slot].generation == peer.generation

    @expanded
    def sample(self, n_slots: int, n_ticks: int) -> None:
        """Add the `readings` to the history, if a sample is due."""
        if n_ticks % min(1 + 2 * n_ticks // N_SAMPLES, self.stride):
            return
        column = self.n_taken % N_SAMPLES
        self.n_taken += 1
        for slot in range(1, n_slots):
            is_read = not math.isnan(self.readings[slot])
            self.history[slot, column] = self.readings[slot] - self.members[slot].origin if is_read else 0.0
            self.is_sampled[slot, column] = is_read
            self.members[slot].n_samples += is_read
        for slot in range(1, n_slots):
            if self.is_sampled[slot, column] and self.members[slot].n_samples % _ROUND == 0:
                self.choose(slot, n_slots)
                self.measure(slot)

    @compiled
    def choose(self, slot: int, n_slots: int) -> None:
        """Keep the closest of a cell's peers and of some further cells."""
        member = self.members[slot]
        kept = self.candidates[:-1]
        found = self.candidates[-1]
        for candidate in kept:
            candidate.slot = 0
        n_further = min(max(_FIRST_CANDIDATES * _ROUND // member.n_samples, _ROUND), n_slots)
        for turn in range(N_PEERS + n_further):
            member.n_tried += turn >= N_PEERS
            other = self.peers[slot, turn].slot if turn < N_PEERS else (slot + member.n_tried) % n_slots
            is_new = other != slot
            for candidate in kept:
                keep_rolled()
                is_new &= candidate.slot != other
            if not (other and is_new and self.relate(slot, other, found)):
                continue
            at = N_PEERS
            while at and (not kept[at - 1].slot or kept[at - 1].unexplained > found.unexplained):
                kept[at] = kept[at - 1]
                at -= 1
            kept[at] = found
        for lane in range(N_PEERS):
            self.peers[slot, lane] = kept[lane]

    @expanded
    def relate(self, slot: int, other: int, peer: Peer) -> bool:
        """Describe another cell as a peer, and tell whether it surely explains half of the variance."""
        ones = xs = ys = xxs = xys = yys = splat(0.0, LANES)
        for column in range(0, N_SAMPLES, LANES):
            is_both = load(self.is_sampled, slot, column, LANES) * load(self.is_sampled, other, column, LANES)
            x = load(self.history, other, column, LANES) * is_both
            y = load(self.history, slot, column, LANES) * is_both
            ones += is_both
            xs += x
            ys += y
            xxs += x * x
            xys += x * y
            yys += y * y
        count = total(ones)
        if count < _LEAST_SAMPLES:
            return False
        x_squares = total(xxs) - total(xs) ** 2 / count
        y_squares = total(yys) - total(ys) ** 2 / count
        products = total(xys) - total(xs) * total(ys) / count
        if x_squares <= SLACK * total(xxs) + MIN_SCALE**2 or y_squares <= SLACK * total(yys) + MIN_SCALE**2:
            return False
        left = 1.0 - products / x_squares * (products / y_squares)
        peer.slot = other
        peer.generation = self.members[other].generation
        peer.unexplained = max(left, SLACK) * (1.0 + _LEAST_SAMPLES / count)
        peer.mean = total(xs) / count
        peer.own_mean = total(ys) / count
        peer.slope = math.copysign(math.sqrt(y_squares) / math.sqrt(x_squares), products)
        return peer.unexplained <= 0.5

    @compiled
    def measure(self, slot: int) -> None:
        """Take the means and covariances of a cell and its peers, over its samples for which any peer has one.

        A peer's missing sample is filled in by what the others say together.
        """
        work = self.work
        consensus = work[_CONSENSUS]
        counts = work[_COUNTS]
        for column in range(N_SAMPLES):
            consensus[column] = counts[column] = 0.0
        for peer in self.peers[slot]:
            for column in range(N_SAMPLES):
                said = peer.own_mean + peer.slope * (self.history[peer.slot, column] - peer.mean)
                consensus[column] += said if self.is_sampled[peer.slot, column] else 0.0
                counts[column] += self.is_sampled[peer.slot, column]
        for column in range(N_SAMPLES):
            consensus[column] /= max(counts[column], 1.0)
            counts[column] = min(counts[column], self.is_sampled[slot, column])
        count = max(_dot(work, _COUNTS, work, _COUNTS), 1.0)
        for lane in range(LANES):
            peer = self.peers[slot, min(lane, N_PEERS - 1)]
            other = slot if lane == _OWN else peer.slot
            for column in range(N_SAMPLES):
                filled = peer.mean + (consensus[column] - peer.own_mean) / peer.slope if peer.slot else 0.0
                work[lane, column] = self.history[other, column] if self.is_sampled[other, column] else filled
            mean = _dot(work, _COUNTS, work, lane) / count
            self.means[slot, lane] = mean + self.members[other].origin
            for column in range(N_SAMPLES):
                work[lane, column] = (work[lane, column] - mean) * counts[column]
            for earlier in range(lane + 1):
                covariance = _dot(work, lane, work, earlier) / count
                self.covariances[slot, lane * LANES + earlier] = covariance
                self.covariances[slot, earlier * LANES + lane] = covariance


@kernel
def _dot(left: np.ndarray, left_row: int, right: np.ndarray, right_row: int) -> float:
    products = splat(0.0, LANES)
    for column in range(0, N_SAMPLES, LANES):
        products += load(left, left_row, column, LANES) * load(right, right_row, column, LANES)
    return total(products)
