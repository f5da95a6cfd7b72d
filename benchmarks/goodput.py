"""Goodput on real weights and two cores, beside the best way to run vLLM on them.

    python -m benchmarks.goodput [--resume | --all | --table]

Every run is kept in goodput_runs.json. Segue's and the best peer's are made afresh; the peers are
tuned again only with --all, or on another kind of machine.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks import report, servers
from benchmarks.goodput_curve import REQUESTS, Goodput, Mix, Point, interpolate, next_rate, send
from loadtest.records import Targets
from loadtest.settings import BenchSettings
from loadtest.workload.settings import WorkloadSettings
from loadtest.workload.workload import Workload

VERSION = 1
PATH = Path(__file__).with_name("goodput_runs.json")
MIXES: dict[str, Mix] = {
    "chat": {"input_tokens": "lognormal:64", "output_tokens": "lognormal:24"},
    "long prompts": {"input_tokens": "lognormal:192", "output_tokens": "lognormal:8"},
    "multi-turn": {
        "input_tokens": "lognormal:48",
        "output_tokens": "lognormal:16",
        "turns": 4,
        "think_time": 1.0,
    },
}
# Targets over the peer's idle TTFT and TPOT, and the share of capacity at which to begin.
LEVELS = {"tight": (3, 3, 0.4), "loose": (10, 6, 0.8)}
SCREENING_REQUESTS, SCREENING_SECONDS = 32, 8  # at least
# A short run hides an overload in its queue, and so would flatter the faster system.
FEWEST_SECONDS, FEWEST_TTFTS = 40, 10
CLOSE = 1.2  # times the least strain, within which a peer is measured in full
SEGUE = "Segue"


def _budget(tokens: int) -> tuple[str, ...]:
    """Small blocks, so that a short conversation finds its last turn cached."""
    sizes = {"--max-num-batched-tokens": tokens, "--max-num-seqs": tokens, "--block-size": 32}
    return tuple(map(str, itertools.chain(*sizes.items())))


BUDGETS = [servers.SPEED * tokens for tokens in (40, 64, 24, 256)]
PAIR_BUDGET = servers.SPEED * 32
PEERS: dict[str, Callable[[], servers.Running]] = {
    **{f"vLLM, budget {each}": partial(servers.vllm, *_budget(each)) for each in BUDGETS},
    f"two vLLMs, budget {PAIR_BUDGET}": partial(
        servers.vllm_pair, *_budget(PAIR_BUDGET), split=False
    ),
    "vLLM disaggregated": partial(servers.vllm_pair, *_budget(max(BUDGETS)), split=True),
}


class Case(msgspec.Struct):
    mix: str
    level: str
    targets: Targets
    first_rate: float
    # By peer: in a short run, the worse of its 90th-percentile TTFT and TPOT, over the target.
    strain: dict[str, float] = {}
    points: dict[str, list[Point]] = {}  # by system

    @property
    def peer(self) -> str:
        """The best of those measured so far; empty before the first."""
        return max(self._finished(), key=lambda peer: self.goodput(peer).rate, default="")

    def goodput(self, system: str) -> Goodput:
        return interpolate(self.points[system])

    def wants(self, system: str, first: float | None = None) -> float | None:
        """The next rate to try. A peer must first hold the goodput of the best so far."""
        points = self.points.get(system, [])
        if system != SEGUE:
            if self.strain[system] > CLOSE * min(self.strain.values()):
                return None
            if self.peer:
                first = self.goodput(self.peer).rate
                if any(not each.held and each.rate <= round(first, 3) for each in points):
                    return None
        return next_rate(points, first or self.first_rate)

    def _finished(self) -> list[str]:
        return [
            system
            for system, points in self.points.items()
            if system != SEGUE and next_rate(points, self.first_rate) is None
        ]


class Runs(msgspec.Struct):
    version: int
    machine: str
    cases: list[Case]

    def save(self) -> None:
        lines = b",\n".join(map(msgspec.json.encode, self.cases))
        head = msgspec.json.encode({"version": self.version, "machine": self.machine})
        PATH.write_bytes(head[:-1] + b',"cases":[\n' + lines + b"\n]}\n")


class Lengths(NamedTuple):
    long_prompt: int  # the 90th percentile, earlier turns included
    new_tokens: float  # that a mean request adds, in and out


def lengths(mix: Mix) -> Lengths:
    prompts, added = [], []
    for item in Workload(WorkloadSettings(**mix)).items(1.0, 2000):
        context = 0
        for turn in item.turns():
            prompts.append(context + turn.prompt_tokens)
            added.append(turn.prompt_tokens + turn.output_tokens)
            context += added[-1]
    return Lengths(round(statistics.quantiles(prompts, n=10)[-1]), statistics.fmean(added))


def make_cases(url: str) -> Iterator[Case]:
    """From the idle speed of the peer at `url`."""
    for name, mix in MIXES.items():
        prompt, new_tokens = lengths(mix)
        sizes = {"input_tokens": str(prompt), "output_tokens": "16", "requests": 5, "warmup": 1}
        alone = BenchSettings(
            url=url, api="token-ids", concurrency=1, extra_body={"temperature": 0}, **sizes
        )
        idle = servers.load(alone)
        capacity = prompt / idle.ttft.p50 / new_tokens
        for level, (ttfts, tpots, share) in LEVELS.items():
            targets = Targets(round(ttfts * idle.ttft.p50, 3), round(tpots * idle.tpot.p50, 3))
            yield Case(name, level, targets, round(share * capacity, 2))


def tune(runs: Runs) -> None:
    for peer, start in PEERS.items():
        if runs.cases and all(peer in case.strain for case in runs.cases):
            continue
        with start() as server:
            runs.cases = runs.cases or list(make_cases(server.url))
            _warm(server.url)
            for case in (case for case in runs.cases if peer not in case.strain):
                mix, (ttft, tpot) = MIXES[case.mix], case.targets
                requests = max(SCREENING_REQUESTS, round(case.first_rate * SCREENING_SECONDS))
                got = send(server.url, mix, case.targets, case.first_rate, requests)
                case.strain[peer] = round(max(got.ttft.p90 / ttft, got.tpot.p90 / tpot), 2)
                print(peer, case, flush=True)
                runs.save()


def measure(runs: Runs) -> None:
    for peer, start in PEERS.items():
        if cases := [case for case in runs.cases if case.wants(peer)]:
            with start() as server:
                _search(runs, cases, peer, server.url)
    for case in runs.cases:
        if case.wants(SEGUE):
            ttft, tpot = case.targets
            with servers.segue("--ttft", f"{ttft}s", "--tpot", f"{tpot}s") as server:
                peers = [
                    each.goodput(each.peer).rate for each in runs.cases if each.mix == case.mix
                ]
                _search(runs, [case], SEGUE, server.url, first=max(peers))


def _search(
    runs: Runs, cases: list[Case], system: str, url: str, first: float | None = None
) -> None:
    _warm(url)
    for case in cases:
        while rate := case.wants(system, first):
            seconds = max(FEWEST_SECONDS, FEWEST_TTFTS * (case.targets.ttft or 0))
            requests = max(REQUESTS, round(rate * seconds))
            summary = send(url, MIXES[case.mix], case.targets, rate, requests)
            case.points.setdefault(system, []).append(Point.of(round(rate, 3), summary))
            print(system, case.mix, case.level, case.points[system][-1], flush=True)
            runs.save()


def _warm(url: str) -> None:
    send(url, MIXES["chat"], Targets(), rate=4.0 * servers.SPEED, requests=16)


def publish(runs: Runs) -> None:
    rows, ratios = [], {}
    for case in runs.cases:
        peer, own = case.goodput(case.peer), case.goodput(SEGUE)
        name, (ttft, tpot) = f"{case.mix}, {case.level}", case.targets
        ratios[name] = own.rate / peer.rate
        rows.append(
            [
                f"{name} ({ttft * 1000:.0f}/{tpot * 1000:.0f})",
                own,
                f"{peer}, {case.peer}",
                f"{ratios[name]:.2f}",
                ", ".join(f"{each.point.longest:.0%}" for each in (own, peer)),
                ", ".join(f"{each.point.gap * 1000:.0f}" for each in (own, peer)),
            ]
        )
    header = ["mix, targets (TTFT/TPOT ms)", "Segue, requests/s", "the best peer", "ratio"]
    header += ["longest tenth on time: Segue, peer", "gap p99 ms: Segue, peer"]
    summary = (
        f"The geometric mean is {statistics.geometric_mean(ratios.values()):.2f}. "
        f"{servers.MODEL} in {servers.DTYPE}, on {runs.machine}."
    )
    plot = report.bars("Goodput over the best peer's", ratios)
    report.publish(
        "performance.md", "goodput", f"{report.table(header, rows)}\n\n{summary}\n\n{plot}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="make only the missing runs")
    mode.add_argument("--all", action="store_true", help="tune the peers afresh too")
    mode.add_argument("--table", action="store_true", help="run nothing")
    given = parser.parse_args()
    runs = msgspec.json.decode(PATH.read_bytes(), type=Runs)
    if runs.version != VERSION:
        raise SystemExit(f"{PATH} has format version {runs.version}, not {VERSION}")
    if not given.table:
        if given.all or runs.machine != report.machine():
            runs = Runs(VERSION, report.machine(), [])
        for case in () if given.resume else runs.cases:
            case.first_rate, case.points = case.goodput(case.peer).point.rate, {}
        tune(runs)
        measure(runs)
    publish(runs)


if __name__ == "__main__":
    main()
