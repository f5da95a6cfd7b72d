"""Sizes both pools with the cost model, and shortlists the cheapest."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

from loadtest.planner.demand import Capacity

MOST_WORKERS = 10**7
UTILISATION = 0.9  # a first guess, which simulation corrects
BUSIEST = 0.95  # of the bound; a short run could hide a queue that grows for ever
SHORTLIST = 3
WORTH_TRYING = 1.35  # times the devices of the cheapest


@dataclass(frozen=True)
class Fleet:
    """With no prefill workers, it is colocated."""

    prefill: Capacity
    decode: Capacity
    prefills: int
    decodes: int

    @property
    def devices(self) -> int:
        prefill, decode = self.prefill.layout.profile, self.decode.layout.profile
        return self.prefills * prefill.devices + self.decodes * decode.devices

    @property
    def ranks(self) -> tuple[int, int]:
        """Of the prefill pool and of the decode pool."""
        prefill, decode = self.prefill.layout.profile, self.decode.layout.profile
        return self.prefills * prefill.ranks, self.decodes * decode.ranks

    @property
    def bound(self) -> float:
        """Requests a second with every worker always busy."""
        return self._rate(1.0, 1.0)

    @property
    def guess(self) -> float:
        return UTILISATION * self._rate(self.prefill.headroom, self.decode.headroom)

    def expected(self, factor: float) -> float:
        """Its goodput, if that is `factor` times the guess."""
        return min(factor * self.guess, BUSIEST * self.bound)

    def _rate(self, headroom: float, decode_headroom: float) -> float:
        prefill, decode = self.prefill, self.decode
        lends = not (self.prefills and decode.layout.profile.lockstep)
        apart = self.prefills * prefill.both * headroom
        apart += self.decodes * decode.both * decode_headroom * lends
        split = min(self.prefills * prefill.prefill * headroom, self.decodes * decode.decode)
        return max(split, apart)

    def with_workers(self, workers: int) -> "Fleet":
        """Divided between the pools as their work is."""
        if not self.prefills:
            return replace(self, decodes=workers)
        prefill, decode = self.prefill.prefill * self.prefill.headroom, self.decode.decode
        ideal = workers * decode / (prefill + decode)
        sizes = [min(max(whole(ideal), 1), workers - 1) for whole in (math.floor, math.ceil)]
        size = max(sizes, key=lambda size: min(size * prefill, (workers - size) * decode))
        return replace(self, prefills=size, decodes=workers - size)

    def sized(self, rate: float, factor: float = 1.0) -> "Fleet":
        """The fewest such workers that are `expected` to serve `rate`."""
        return self.with_workers(self._fewest(lambda fleet: fleet.expected(factor) >= rate))

    def under(self, devices: float) -> "Fleet":
        """The most such workers with fewer devices than that, which this fleet must have."""
        return self.with_workers(self._fewest(lambda fleet: fleet.devices >= devices) - 1)

    def _fewest(self, enough: Callable[["Fleet"], bool]) -> int:
        counts = range(1 + bool(self.prefills), MOST_WORKERS)
        return counts.start + bisect_left(counts, True, key=lambda n: enough(self.with_workers(n)))


def pairs(capacities: list[Capacity]) -> list[Fleet]:
    """Every two layouts that can meet their targets and exchange KV."""
    return [
        Fleet(prefill, decode, 1, 1)
        for prefill, decode in product(capacities, repeat=2)
        if prefill.prefill
        and decode.decode
        and prefill.layout.precision == decode.layout.precision
        and math.lcm(*(sizes := (prefill.layout.tensor_parallel, decode.layout.tensor_parallel)))
        in sizes
    ]


def colocated(capacities: list[Capacity]) -> list[Fleet]:
    return [Fleet(each, each, 0, 1) for each in capacities if each.both]


def shortlist(fleets: list[Fleet], rate: float) -> list[Fleet]:
    sized = sorted((each.sized(rate) for each in fleets), key=lambda f: (f.devices, -f.guess))
    return [each for each in sized[:SHORTLIST] if each.devices <= WORTH_TRYING * sized[0].devices]
