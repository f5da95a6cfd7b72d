"""What a router costs: Segue beside Dynamo's frontend and vllm-router."""

import argparse
import os
import statistics
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import uvloop

from benchmarks import report
from benchmarks import router_systems as systems
from benchmarks.router_load import CHAT, TEXT, Client, Request, Texts, connect, request
from benchmarks.router_systems import Router

# A figure is the median of a start's rounds, then of the starts, which the systems take in turn.
ROUNDS, STARTS = 3, 3
TURNS, TURN_TOKENS = 60, 500
SYSTEMS: dict[str, Callable[[Path, bool], AbstractContextManager[Router]]] = {
    "Dynamo": systems.dynamo,
    "Segue, split": lambda folder, paced: systems.segue(folder, paced, "--placement", "split"),
    "Segue, default": systems.segue,
    "vllm-router, split": partial(systems.vllm_router, split=True),
    "vllm-router, one hop": partial(systems.vllm_router, split=False),
}


class Trial:
    """The measurements of one running router. Every system gets the same texts."""

    def __init__(self, router: Router, client: Client, texts: Texts, scale: float) -> None:
        self._router = router
        self._client = client
        self._texts = texts
        self._scale = scale

    async def per_token(self, path: str) -> list[float]:
        requests = [request(path, self._texts(128), 256) for _ in range(self._count(128))]
        return [await self._cpu(requests, 128, events=256) / 256 * 1e6]

    async def per_request(self, path: str, prompt: int, answer: int, count: int) -> list[float]:
        requests = [request(path, self._texts(prompt), answer) for _ in range(self._count(count))]
        return [await self._cpu(requests, 32 if prompt < 1000 else 4, self._events(answer)) * 1e6]

    async def next_turn(self) -> list[float]:
        def exchange() -> list[dict[str, str]]:
            roles = (("assistant", 100), ("user", 50))
            return [{"role": role, "content": self._texts(tokens)} for role, tokens in roles]

        messages = [
            {"role": ("user", "assistant")[turn % 2], "content": self._texts(TURN_TOKENS)}
            for turn in range(TURNS - 1)
        ]
        await self._client.send(request(CHAT, messages, 4))
        turns = [request(CHAT, messages := messages + exchange(), 4) for _ in range(10)]
        return [await self._cpu(turns, 1, self._events(4)) * 1e6]

    async def ttft(self, rate: float) -> list[float]:
        requests = [request(CHAT, self._texts(32), 4) for _ in range(self._count(1000))]
        replies = await self._client.open_loop(requests, rate)
        cuts = statistics.quantiles([reply.ttft * 1e6 for reply in replies], n=100)
        return [cuts[49], cuts[98]]

    def _events(self, tokens: int) -> int:
        return 1 if self._router.merges else tokens

    def _count(self, usual: int) -> int:
        return max(2, round(usual * self._scale))

    async def _cpu(self, requests: Sequence[Request], clients: int, events: int) -> float:
        """Seconds for each request."""
        before = self._router.cpu()
        replies = await self._client.closed_loop(requests, clients)
        spent = self._router.cpu() - before
        for reply in replies:
            if b'"length"' not in reply.body:
                raise RuntimeError(f"an answer ended early: {reply.body[-600:]!r}")
        # A token that holds part of a character has no event of its own.
        if statistics.mean(reply.events for reply in replies) < 0.9 * events:
            raise RuntimeError(f"answers are short of {events} events: {replies[0].body[-600:]!r}")
        return spent / len(requests)


Measure = Callable[[Trial], Awaitable[list[float]]]
SMALL = "CPU per small request, chat"
PACED: dict[str, Measure] = {
    "CPU per streamed token, chat": lambda trial: trial.per_token(CHAT),
    "CPU per streamed token, completions": lambda trial: trial.per_token(TEXT),
}
INSTANT: dict[str, Measure] = {
    SMALL: lambda trial: trial.per_request(CHAT, 32, 4, 600),
    "CPU per small request, completions": lambda trial: trial.per_request(TEXT, 32, 4, 600),
    "CPU per new 8,000-token prompt": lambda trial: trial.per_request(CHAT, 8000, 4, 24),
    "CPU for the next turn of 30,000 tokens": Trial.next_turn,
}
LATENCIES = ("TTFT at half load, median", "TTFT at half load, 99th percentile")


async def measure(
    router: Router, folder: Path, rows: dict[str, Measure], scale: float
) -> dict[str, list[float]]:
    figures = {}
    async with connect(router.url) as client:
        trial = Trial(router, client, Texts(folder), scale)
        await trial.per_request(CHAT, 32, 4, 100)  # to warm up
        for name, row in rows.items():
            figures[name] = _medians([await row(trial) for _ in range(ROUNDS)])
    return figures


def compare(folder: Path, names: list[str], scale: float) -> tuple[dict[str, list[float]], float]:
    """Each system's column, and the rate that half fills the first one's core."""
    runs: dict[str, list[list[float]]] = {name: [] for name in names}
    rate = 0.0
    for name in names * max(1, round(STARTS * scale)):
        with SYSTEMS[name](folder, True) as router:
            figures = uvloop.run(measure(router, folder, PACED, scale))
        with SYSTEMS[name](folder, False) as router:
            figures |= uvloop.run(measure(router, folder, INSTANT, scale))
            rate = rate or 0.5e6 / figures[SMALL][0]
            latency: dict[str, Measure] = {"TTFT": partial(Trial.ttft, rate=rate)}
            figures |= uvloop.run(measure(router, folder, latency, scale))
        runs[name].append([figure for row in figures.values() for figure in row])
        print(name, [round(figure, 1) for figure in runs[name][-1]], flush=True)
    return {name: _medians(own) for name, own in runs.items()}, rate


def _medians(runs: list[list[float]]) -> list[float]:
    return [statistics.median(each) for each in zip(*runs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=SYSTEMS, help="publishes nothing")
    parser.add_argument("--scale", type=float, default=1.0, help="of the number of requests")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {systems.OTHER_CORE})
    with systems.model_folder() as folder:
        columns, rate = compare(folder, arguments.only or list(SYSTEMS), arguments.scale)
    rows = [
        [label, *(f"{figure:,.1f}" if figure < 100 else f"{figure:,.0f}" for figure in figures)]
        for label, *figures in zip([*PACED, *INSTANT, *LATENCIES], *columns.values(), strict=True)
    ]
    text = report.table(["microseconds", *columns], rows)
    text += f"\n\nOn {report.machine()}. Half load is {rate:,.0f} requests a second."
    if arguments.only or arguments.scale != 1:
        print(text)
    else:
        report.publish("performance.md", "peers", text)


if __name__ == "__main__":
    main()
