"""Goodput from a few runs. Real ones are slow, so it is interpolated between two rates."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks import servers
from loadtest.records import Targets
from loadtest.settings import BenchSettings
from loadtest.summary import Summary, attainment_bounds

REQUESTS = 200
ATTAINMENT = 0.9
STEP = 1.25  # between rates that are tried
LOWEST = 1 / 8  # of the first rate, below which goodput counts as zero

Mix = dict[str, Any]  # settings of `segue bench`


class Point(NamedTuple):
    rate: float
    met: int
    longest: float  # the attainment of the longest tenth of prompts
    gap: float  # the 99th percentile, in seconds
    requests: int = REQUESTS

    @classmethod
    def of(cls, rate: float, summary: Summary) -> "Point":
        longest = summary.by_prompt_length[-1].attainment
        return cls(
            rate, summary.met, round(longest, 3), round(summary.gap.p99, 4), summary.requests
        )

    @property
    def held(self) -> bool:
        return self.met >= ATTAINMENT * self.requests


class Goodput(NamedTuple):
    rate: float
    low: float  # where the 95% bounds on attainment cross `ATTAINMENT`
    high: float
    point: Point  # the fastest that held

    def __str__(self) -> str:
        return f"{self.rate:.2f} ({self.low:.2f} to {self.high:.2f})"


def send(url: str, mix: Mix, targets: Targets, rate: float, requests: int = REQUESTS) -> Summary:
    settings = BenchSettings(
        url=url,
        model=servers.MODEL,
        api="token-ids",
        rate=rate,
        requests=requests,
        extra_body={"temperature": 0},
        **targets._asdict(),
        **mix,
    )
    return servers.load(settings)


def next_rate(points: list[Point], first: float) -> float | None:
    """None once one rate has held and a higher one has missed."""
    if not points:
        return first
    rates = [point.rate for point in points]
    if all(point.held for point in points):
        return max(rates) * STEP
    if min(points).held or min(rates) < LOWEST * max(rates):
        return None
    return min(rates) / STEP


def find(trial: Callable[[float], Summary], first: float) -> Goodput:
    points: list[Point] = []
    while (rate := next_rate(points, first)) is not None:
        points.append(Point.of(rate, trial(rate)))
    return interpolate(points)


def interpolate(points: list[Point]) -> Goodput:
    """The odds of a miss are taken to be a power of the rate between the two nearest points."""
    missed = min(point for point in points if not point.held)
    held = max((point for point in points if point.rate < missed.rate), default=None)
    if held is None:
        return Goodput(0.0, 0.0, missed.rate, missed)
    start, end = (_log_odds((each.met + 0.5) / (each.requests + 1)) for each in (held, missed))
    power = math.log(missed.rate / held.rate) / (end - start)
    lowest, highest = attainment_bounds(round(ATTAINMENT * held.requests), held.requests)
    rate, low, high = (
        held.rate * math.exp(power * (_log_odds(share) - start))
        for share in (ATTAINMENT, highest, lowest)
    )
    return Goodput(rate, low, high, held)


def _log_odds(share: float) -> float:
    return math.log(share / (1 - share))
