"""A schedule as the cost model sees it: each step's work on the sampled ranks, and its traffic.

A step's transfers end together for all ranks, near enough, because each waits for its peers. So
only the heaviest traffic of each step is kept.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from ring_attention.planning.program import FEWEST_SUMMED
from ring_attention.planning.schedule import Schedule
from ring_attention.planning.survey import Sample


class Work(NamedTuple):
    """What one rank computes in one step."""

    pairs: float  # Visible pairs of a batch row.
    queries: float  # Those that see any of the keys.
    keys: int
    launches: int
    adding: int = 0  # The rows that are read or written to add the gradients that come home.


class Flow(NamedTuple):
    """The keys that a rank receives from `distance` ranks behind, and sends as far ahead."""

    distance: int
    received: int
    sent: int


Traffic = tuple[Flow, ...]  # Of one rank.


class Stage(NamedTuple):
    """One step. Traffic is given for the rank with the longest message and for the busiest one."""

    work: Sequence[Work]
    keys: tuple[Traffic, Traffic] = ((), ())
    gradients: tuple[Traffic, Traffic] = ((), ())


def make_stages(schedule: Schedule, samples: Sequence[Sample]) -> list[Stage]:
    """The stages of `schedule`, of which the first is each rank's own keys."""
    own = Stage([Work(s.pairs[0], s.queries, s.keys, 1) for s in samples])
    if schedule.strategy == "ring":
        return [own, *_ring_stages(len(schedule.hops), samples)]
    steps = added = schedule.hops[1:]
    if schedule.in_waves:  # Their gradients wait for the last wave's, and are all added together.
        added = [*(() for _ in steps[1:]), list(chain(*steps))]
    return [own, *(_gather_stage(*both, samples) for both in zip(steps, added, strict=True))]


def _work(sample: Sample, pairs: float, keys: int, launches: int, adding: int) -> Work:
    if not keys:
        return Work(0.0, 0.0, 0, 0, adding)
    # A triangle of pairs involves twice the queries that see its average key.
    return Work(pairs, min(sample.queries, 2 * pairs / keys), keys, launches, adding)


def _adding(keys: int, messages: int) -> int:
    """An add reads two rows and writes one. A sum reads each message, and writes what is added."""
    return keys * (messages + 1 + 3 if messages >= FEWEST_SUMMED else 3 * messages)


def _ring_stages(count: int, samples: Sequence[Sample]) -> Iterator[Stage]:
    lent = [blocks_lent(sample, count) for sample in samples]
    for hop in range(1, count):
        work = []
        for sample, blocks in zip(samples, lent, strict=True):
            read = sample.fetched[hop]
            keys = read[-1].stop - read[0].start if read else 0
            returned = 0 if blocks[hop + 2] == blocks[hop] else blocks[hop]
            work.append(_work(sample, sample.pairs[hop], keys, 1, _adding(returned, 1)))
        longest = max(blocks[hop] for blocks in lent)
        passed_on = longest == max(blocks[hop + 2] for blocks in lent)
        fetch, back = ((Flow(d, longest, longest),) for d in (1, 2 if passed_on else -hop))
        yield Stage(work, (fetch, fetch), (back, back))


def blocks_lent(sample: Sample, count: int) -> list[int]:
    """How many of the rank's keys travel as far as each hop, or further."""
    lengths, start, stop = [0] * (count + 2), sample.keys, 0
    for hop in reversed(range(1, count)):
        if spans := sample.served[hop]:
            start, stop = min(start, spans[0].start), max(stop, spans[-1].stop)
        lengths[hop] = stop - start if stop else 0
    return lengths


def _gather_stage(hops: Sequence[int], added: Sequence[int], samples: Sequence[Sample]) -> Stage:
    """The step that serves `hops`, after which the gradients from the hops `added` are added."""
    work, traffic = [], []
    for sample in samples:
        received = [sum(map(len, sample.fetched[hop])) for hop in hops]
        sent = [sum(map(len, sample.served[hop])) for hop in hops]
        # A message of several spans mostly serves several runs of queries, and a band takes one.
        scattered = sum(len(sample.fetched[hop]) > 1 for hop in hops)
        pairs = sum(sample.pairs[hop] for hop in hops)
        alike = Counter(tuple(sample.served[hop]) for hop in added)
        adding = sum(_adding(sum(map(len, spans)), count) for spans, count in alike.items())
        work.append(_work(sample, pairs, sum(received), max(scattered, 1), adding))
        traffic.append((received, sent))

    longest = max(traffic, key=lambda both: max(map(max, both)))
    busiest = max(traffic, key=lambda both: max(map(sum, both)))
    keys, gradients = [], []
    for received, sent in (longest, busiest):
        keys.append(tuple(map(Flow, hops, received, sent)))
        gradients.append(tuple(map(Flow, [-hop for hop in hops], sent, received)))
    return Stage(work, (keys[0], keys[1]), (gradients[0], gradients[1]))
