"""Simulated clients: each sends one conversation at its time, and records its answers."""

import asyncio
import itertools
import math
import random
import sys
from array import array
from collections.abc import Callable
from typing import Any, cast

from loadtest.records import Record, Targets
from loadtest.simulator.cluster import SimulatedRouter
from loadtest.summary import Tally
from loadtest.workload.items import Item, draws
from protocol.messages import Output
from protocol.request import Sampling
from router.flight import Flight, ServingError


class _Tokens(array):  # type: ignore[type-arg]
    """Stands in for a list of ids. Copying and hashing a list would be a third of a run."""

    def __add__(self, other: Any) -> "_Tokens":
        joined = _Tokens("i", self)
        joined.extend(other)
        return joined


class Clients:
    def __init__(
        self, routers: list[SimulatedRouter], targets_of: Callable[[int], Targets], *, exact: bool
    ) -> None:
        """`targets_of` takes a prompt's length. Unless `exact`, answers come in lumps."""
        self.tally = Tally(Targets())
        self.first_gaps: list[float] = []  # between the first two tokens of split requests
        self.exact = exact
        self.loop = asyncio.get_running_loop()
        self._routers = routers
        self._balancer = random.Random(0)
        self._targets_of = targets_of
        self.start = self.loop.time()
        self._unanswered = 0
        self._misses_left = math.inf
        self._over = asyncio.Event()

    async def send(self, items: list[Item], *, measured: bool) -> None:
        for item in items:
            await asyncio.sleep(self.start + item.at - self.loop.time())
            if self._over.is_set():
                return
            self.ask(item, None, measured)

    async def measure(self, items: list[Item], give_up_below: float) -> None:
        self._unanswered = sum(1 for item in items for _ in item.turns())
        self._misses_left = self._unanswered * (1 - give_up_below) + 1e-9
        await self.send(items, measured=True)
        await self._over.wait()

    def ask(self, item: Item, history: list[int] | None, measured: bool) -> None:
        if item.prefix:
            data = (draws(item, "simulated") >> 1).tobytes()
        else:
            data = item.number.to_bytes(4, sys.byteorder) * item.prompt_tokens
        tokens = _Tokens("i", data)
        prompt = tokens.tolist() if self.exact else cast(list[int], tokens)
        turn = _Turn(self, item, prompt if history is None else history + prompt, measured)
        try:
            self._balancer.choice(self._routers).submit(turn.flight)
        except ServingError as error:
            turn.on_error(error)

    def record(self, record: Record, turns: int) -> None:
        """`turns` counts the request and any that will never follow it."""
        if self._over.is_set():
            return
        met = self.tally.met
        self.tally.add(record, self._targets_of(record.prompt_tokens))
        self._unanswered -= turns
        self._misses_left -= self.tally.met == met
        if self._unanswered <= 0 or self._misses_left < 0:
            self._over.set()


class _Turn:
    """One request. It is its flight's listener."""

    def __init__(self, clients: Clients, item: Item, prompt: list[int], measured: bool) -> None:
        self.flight = Flight("simulated", prompt, Sampling(max(item.output_tokens, 1)), self)
        self._prompt = prompt
        self._clients = clients
        self._item = item
        self._measured = measured
        self._times: list[float] = []  # of the first two outputs, or of all when exact

    def on_output(self, output: Output) -> None:
        clients, flight = self._clients, self.flight
        if clients.exact or len(self._times) < 2:
            self._times.append(clients.loop.time())
        if output.finish:
            if (then := self._item.then) is not None:
                history = self._prompt + flight.output
                clients.loop.call_later(then.at, clients.ask, then, history, self._measured)
            self._end(None, 1)

    def on_error(self, error: ServingError) -> None:
        self._end(error.code, sum(1 for _ in self._item.turns()))

    def _end(self, error: str | None, turns: int) -> None:
        clients, flight = self._clients, self.flight
        if not self._measured:
            return
        gaps = [later - earlier for earlier, later in itertools.pairwise(self._times)]
        if flight.path == "split":
            clients.first_gaps += gaps[:1]
        due = flight.arrival_time
        record = Record(
            due=due - clients.start,
            prompt_tokens=len(flight.prompt),
            output_tokens=len(flight.output),
            ttft=(flight.first_token_time or due) - due,
            latency=clients.loop.time() - due,
            gaps=gaps if clients.exact else (),
            error=error,
            cached_tokens=flight.cached_tokens,
            path=flight.path,
        )
        clients.record(record, turns)
