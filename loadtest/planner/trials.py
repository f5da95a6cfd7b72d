"""Finds a fleet's goodput in the simulator, and the size at which it serves the rate."""

import math
from bisect import insort
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from loadtest.planner.demand import Capacity, Demand
from loadtest.planner.fleets import BUSIEST, Fleet
from loadtest.search import MIN_TRIAL_TTFTS, Goodput, find_goodput
from loadtest.simulator.trial import Deployment, simulate
from loadtest.summary import Summary

MOST_RANKS = 16  # that are simulated; a larger fleet is represented by a slice
MOST_RUNNING = 800  # requests at once in that slice
SCREENING = 4  # times fewer requests while candidates are compared
MOST_STEPS = 300_000  # of ranks in one trial, which limits a light load's requests
LONGEST_TRIAL = 4  # times --requests, where fewer would let the TTFT target hide an overload
FEWEST_REQUESTS = 100
PRECISION, BRIEF_PRECISION = 0.04, 0.1
WIDEST_SEARCH = 16  # times its start, either way
HOPELESS = 4  # times a rival's devices, above which the search gives up

Trial = Callable[[float], Summary]


class Outcome(NamedTuple):
    fleet: Fleet
    goodput: float
    summary: Summary  # at that rate
    whole: bool  # whether this very fleet was simulated, and not a slice or another size

    def resized(self, rate: float) -> "Outcome":
        """For `rate`, if the cost model is out by the same factor at that size."""
        factor = self.goodput / self.fleet.guess
        if (fleet := self.fleet.sized(rate, factor)) == self.fleet:
            return self
        return Outcome(fleet, fleet.expected(factor), self.summary, whole=False)

    @property
    def cost(self) -> tuple[int, float]:
        return self.fleet.devices, -self.goodput


def screen(fleets: list[Fleet], demand: Demand, rival: float = math.inf) -> list[Outcome]:
    """Those that serve the rate in brief trials, cheapest first.

    `rival` is the devices of another fleet that does.
    """
    screened: list[Outcome] = []
    for index, fleet in enumerate(fleets):
        if index and _running(_slice(fleet, demand), demand) > 2 * MOST_RUNNING:
            continue  # it takes so long to fill that only the cost model's favourite is worth it
        most = screened[0].fleet.devices if screened else HOPELESS * rival
        lowest = demand.rate * fleet.devices / most
        trial = partial(_trial, demand, fleet, brief=True)
        if found := _measure(fleet, demand, trial, 1.1 * fleet.guess, lowest, BRIEF_PRECISION):
            insort(screened, found.resized(demand.rate), key=lambda each: each.cost)
    return screened


def confirm(screened: list[Outcome], demand: Demand) -> list[Outcome]:
    """The best comes first, and has had long trials."""
    settled: list[Outcome] = []
    # A longer run may show that the favourite needs more devices than the next one.
    for outcome in screened[:2]:
        most = settled[0].fleet.devices if settled else math.inf
        if most <= outcome.fleet.devices:
            return [*settled, *screened[1:]]
        if found := _settle(outcome, demand, most):
            insort(settled, found, key=lambda each: each.cost)
    return settled


def deployment_of(fleet: Fleet, max_sequences: int) -> Deployment:
    return Deployment(
        fleet.prefills,
        fleet.decodes,
        fleet.prefill.layout.profile,
        fleet.decode.layout.profile,
        placement="adaptive" if fleet.prefills else "colocated",
        max_sequences=max_sequences,
    )


def _settle(outcome: Outcome, demand: Demand, devices: float) -> Outcome | None:
    """The smallest size that serves the rate on fewer than `devices`, and then its goodput."""
    trial = cache(partial(_trial, demand, brief=False))
    rate, first = demand.rate, outcome.fleet

    def load(factor: float) -> tuple[Fleet, float]:
        """A load far under the goodput would be slow to simulate, and say little."""
        fleet = first.sized(rate, factor)
        return fleet, max(rate, fleet.expected(factor) / 2)

    start = outcome.goodput / first.guess * (1 + 1e-9)
    largest, smallest = first.under(devices), first.sized(0.0)
    lowest, highest = rate / largest.guess * (1 + 1e-9), max(start, rate / smallest.guess)
    size = _search(demand, lambda factor: trial(*load(factor)), start, lowest, highest, PRECISION)
    if not size.summary:
        return None
    fleet, held = load(size.rate)
    if fleet.expected(size.missed_at or math.inf) <= held * (1 + 2 * PRECISION):
        return Outcome(fleet, held, size.summary, _slice(fleet, demand) == fleet)
    hope = max(fleet.expected(size.rate), held)
    return _measure(fleet, demand, partial(trial, fleet), hope, held, PRECISION)


def _measure(
    fleet: Fleet, demand: Demand, trial: Trial, start: float, lowest: float, precision: float
) -> Outcome | None:
    highest = BUSIEST * fleet.bound
    start = start if start * (1 + precision) < highest else highest
    found = _search(demand, trial, start, lowest, highest, precision)
    whole = _slice(fleet, demand) == fleet
    return Outcome(fleet, found.rate, found.summary, whole) if found.summary else None


def _search(
    demand: Demand, trial: Trial, start: float, lowest: float, highest: float, precision: float
) -> Goodput:
    return find_goodput(
        trial,
        start,
        attainment=demand.settings.attainment,
        precision=precision,
        step=(1 + precision) ** 2 - 1e-6,  # so that one bisection ends the search
        longest_step=2.0,
        lowest=max(lowest, start / WIDEST_SEARCH),
        highest=min(highest, start * WIDEST_SEARCH),
    )


def _trial(demand: Demand, fleet: Fleet, rate: float, *, brief: bool) -> Summary:
    settings, part = demand.settings, _slice(fleet, demand)
    steps = sum(part.ranks) / max(part.decode.layout.profile.cost_model.unloaded_step, 1e-6)
    warm_up = round(1.25 * _running(part, demand) * rate / fleet.bound)
    rate *= part.guess / fleet.guess
    affordable = round(MOST_STEPS * rate / steps)
    requests = min(settings.requests, affordable) // (SCREENING if brief else 1)
    requests = max(requests, FEWEST_REQUESTS)
    if not brief and demand.ttft < math.inf:
        lasting = round(MIN_TRIAL_TTFTS * demand.ttft * rate)
        requests = max(requests, min(lasting, LONGEST_TRIAL * settings.requests, affordable))
    items = list(demand.workload.items(rate, warm_up + requests))
    return simulate(
        deployment_of(part, settings.max_sequences),
        items,
        settings.targets,
        warm_up=len(items) * warm_up // (warm_up + requests),  # which counts conversations
        give_up_below=settings.attainment,
    )


def _running(fleet: Fleet, demand: Demand) -> float:
    """The most requests that decode at once."""
    seats = sum(fleet.ranks) * demand.settings.max_sequences
    return min(fleet.bound * demand.answer * demand.tpot, seats)


def _slice(fleet: Fleet, demand: Demand) -> Fleet:
    """The part to simulate, in about the fleet's proportions."""
    share = min(1.0, MOST_RANKS / sum(fleet.ranks), MOST_RUNNING / _running(fleet, demand))
    fewest = min(filter(None, fleet.ranks))
    share = max(round(fewest * share), 1) / fewest
    prefill, prefills = _pool(fleet.prefill, round(fleet.ranks[0] * share))
    decode, decodes = _pool(fleet.decode, round(fleet.ranks[1] * share))
    return Fleet(prefill, decode, prefills, decodes)


def _pool(capacity: Capacity, ranks: int) -> tuple[Capacity, int]:
    """Workers with about this many ranks in all. Costs are each rank's, so they do not change."""
    layout, *rates, headroom = capacity
    workers = math.ceil(ranks / layout.profile.ranks)
    each = round(ranks / workers) if workers else layout.profile.ranks
    prefill, decode, both = (each / layout.profile.ranks * rate for rate in rates)
    layout = layout._replace(profile=replace(layout.profile, ranks=each))
    return Capacity(layout, prefill, decode, both, headroom), workers
