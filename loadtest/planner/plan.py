"""Compares the best disaggregated fleet with the best colocated one."""

import math
import signal
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np

from loadtest.planner import fleets
from loadtest.planner.demand import Capacity, Demand
from loadtest.planner.layouts import Layout
from loadtest.planner.trials import Outcome, confirm, screen
from protocol.errors import StartupError

WORTH_SPLITTING = 1.05  # times colocated goodput; less is within the search's precision
CURVE_POINTS = 14

Curve = list[tuple[float, float]]  # tokens a second for one user, and for one device


class Plan(NamedTuple):
    demand: Demand
    disaggregated: list[Outcome]  # the best first
    colocated: list[Outcome]
    curves: dict[str, Curve]

    @property
    def pays(self) -> bool:
        """Whether disaggregation needs fewer devices, or serves clearly more on as many."""
        if not (self.disaggregated and self.colocated):
            return bool(self.disaggregated)
        ours, theirs = self.disaggregated[0], self.colocated[0]
        return ours.cost < (theirs.fleet.devices, -WORTH_SPLITTING * theirs.goodput)

    @property
    def chosen(self) -> Outcome:
        return (self.disaggregated if self.pays else self.colocated)[0]


def make_plan(layouts: list[Layout], demand: Demand) -> Plan:
    layouts = _usable(layouts, demand)
    capacities = [demand.capacity(layout, demand.tpot) for layout in layouts]
    with get_context("spawn").Pool(1, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as helper:
        screened = screen(fleets.shortlist(fleets.pairs(capacities), demand.rate), demand)
        rival = screened[0].fleet.devices if screened else math.inf
        elsewhere = helper.apply_async(_best_colocated, (capacities, demand, rival))
        disaggregated, colocated = confirm(screened, demand), elsewhere.get()
    if not disaggregated and not colocated:
        raise StartupError(
            "the targets are so near an idle worker's times that no simulated load met them: "
            "raise --ttft or --tpot, or lower --attainment"
        )
    return Plan(demand, disaggregated, colocated, _curves(layouts, demand))


def _best_colocated(capacities: list[Capacity], demand: Demand, rival: float) -> list[Outcome]:
    shortlist = fleets.shortlist(fleets.colocated(capacities), demand.rate)
    return confirm(screen(shortlist, demand, rival), demand)


def _usable(layouts: list[Layout], demand: Demand) -> list[Layout]:
    """Those that hold the longest request. It explains a target that none of them can meet."""
    usable = [layout for layout in layouts if layout.profile.kv_tokens >= demand.longest]
    if not usable:
        raise StartupError(
            f"the longest request has {demand.longest:,} tokens, and the largest KV cache holds "
            f"{max(layout.profile.kv_tokens for layout in layouts):,}"
        )
    for name, target, idle, work in (
        ("ttft", demand.ttft, demand.idle_ttft, f"a prompt of {demand.hard_prompt[1]:,} tokens"),
        ("tpot", demand.tpot, demand.idle_tpot, "each token"),
    ):
        if idle(fastest := min(usable, key=idle)) >= target:
            raise StartupError(
                f"--{name} {target * 1000:g}ms cannot be met: the fastest worker ({fastest}) "
                f"takes {idle(fastest) * 1000:,.1f} ms for {work}, with nothing else to do"
            )
    return usable


def _curves(layouts: list[Layout], demand: Demand) -> dict[str, Curve]:
    """The cost model's bounds, from the fastest possible TPOT to a slow one."""
    fastest = 1.05 * min(map(demand.idle_tpot, layouts))
    curves: dict[str, Curve] = {"disaggregated": [], "colocated": []}
    for tpot in np.geomspace(fastest, max(8 * fastest, 1.5 * demand.tpot), CURVE_POINTS).tolist():
        capacities = [demand.capacity(layout, tpot) for layout in layouts]
        device_seconds = {
            "disaggregated": [
                pair.prefill.layout.profile.devices / pair.prefill.prefill
                + pair.decode.layout.profile.devices / pair.decode.decode
                for pair in fleets.pairs(capacities)
            ],
            "colocated": [each.devices / each.bound for each in fleets.colocated(capacities)],
        }
        for name, seconds in device_seconds.items():
            curves[name] += [(1 / tpot, demand.answer / min(seconds))] if seconds else []
    return curves
