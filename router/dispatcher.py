"""Carries flights through the workers. Whatever fails, the remedy is a new attempt."""

import asyncio
import itertools
from typing import Any, NoReturn

from protocol import messages as m
from protocol.counters import Counters
from protocol.identity import Fingerprint
from protocol.link import HEARTBEAT
from protocol.load import Cached, Load
from protocol.request import Ticket
from router.fleet import Fleet, Member, introduce
from router.flight import Flight, Outcome, ServingError, Stage
from router.observer import Observer
from router.scheduling.demand import Demand, Seat
from router.scheduling.scheduler import Scheduler
from router.settings import DispatchSettings

MAX_FAILURES = 4  # attempts lost in a row before a request is taken to be their cause
PROGRESS_TOKENS = 8  # an attempt that gave this many shows that the request can be served


class Dispatcher:
    def __init__(
        self, fleet: Fleet, scheduler: Scheduler, settings: DispatchSettings, observer: Observer
    ) -> None:
        self.fleet = fleet
        self.scheduler = scheduler
        self.observer = observer
        self.flights: dict[int, Flight] = {}  # by present attempt
        self.queued: dict[Flight, None] = {}
        self._queued_tokens = 0
        self._settings = settings
        self._attempts = itertools.count(1)
        self._loop = asyncio.get_running_loop()
        self._placing = False

    def submit(self, *flights: Flight) -> None:
        """Takes all of one request's flights, or raises `ServingError` and takes none."""
        now = self._loop.time()
        for flight in flights:
            flight.arrival_time = flight.arrival_time or now
        limits = self._settings
        if len(self.queued) >= limits.max_queue or self._queued_tokens >= limits.max_queue_tokens:
            for flight in flights:
                self._end(flight, "rejected")
            raise ServingError(429, "overloaded", "The request queue is full.", retry_after=1)
        for flight in flights:
            self._enqueue(flight, splittable=flight.sampling.prompt_logprobs is None)

    def close(self, flight: Flight, outcome: Outcome = "cancelled") -> None:
        """Ends a flight everywhere; "ok" is for one that met a stop string. Safe to repeat."""
        if flight.stage is not Stage.ENDED:
            self._abandon(flight)
            self._end(flight, outcome)

    async def run(self) -> NoReturn:
        """Gives the scheduler the time, and ends flights that no worker has come back for."""
        last_seen: dict[Fingerprint | None, float] = {}
        while True:
            await asyncio.sleep(HEARTBEAT)
            now = self._loop.time()
            if serving := self.fleet.serving():
                last_seen.update(dict.fromkeys([None, *serving], now))
            for flight in list(self.queued):
                since = max(last_seen.get(flight.fingerprint, 0.0), flight.arrival_time)
                if now - since > self._settings.worker_wait:
                    reason = f"No worker could serve the request for {now - since:.0f} s."
                    self._fail(flight, ServingError(503, "no_worker", reason, retry_after=5))
            self._dismiss_drained()
            self._place_soon()

    def worker_joined(self, member: Member) -> None:
        self.fleet.join(member)
        self.scheduler.worker_joined(member.info, self._loop.time())
        self._place_soon()

    def worker_left(self, member: Member) -> None:
        worker = member.info.id
        self.fleet.leave(member)
        if not member.draining:
            self.scheduler.worker_left(worker)
        self.observer.worker_left(member.info, member.counters)
        for flight in list(self.flights.values()):
            if any(seat.worker == worker for seat in flight.seats()):
                reason = "drain" if member.draining else "worker_lost"
                self._retry(flight, reason, worker, "its worker was lost")

    def handle(self, member: Member, messages: list[Any]) -> None:
        """Takes one frame from a worker."""
        now = self._loop.time()
        for message in messages:
            kind = type(message)
            if kind is m.Output:
                if flight := self.flights.get(message.attempt):
                    self._output(flight, member, message, now)
            elif kind is Load:
                member.loads[message.rank] = message
                if not member.draining:
                    self.scheduler.reported(member.info.id, message, now)
            elif kind is Counters:
                member.counters = message
            elif kind is Cached:
                if not member.draining:
                    self.scheduler.cached(member.info.id, message)
            elif kind is m.Drain:
                if not member.draining:
                    member.draining = True
                    self.scheduler.worker_left(member.info.id)
            elif flight := self.flights.get(message.attempt):
                self._advance(flight, member, message, now)
            elif kind is m.Issued:
                self._discard(member, message.ticket)
        self._place_soon()

    def _output(self, flight: Flight, member: Member, output: m.Output, now: float) -> None:
        if flight.last_token_time is None:
            flight.first_token_time = now
            if flight.path == "local":
                flight.cached_tokens = output.cached_tokens
            flight.fingerprint = member.info.engine.fingerprint
        elif now - flight.last_token_time > flight.worst_gap:
            flight.worst_gap = now - flight.last_token_time
        if flight.silent:
            flight.silent = False
            assert flight.demand is not None
            self.scheduler.first_token(flight.demand, now)
        flight.last_token_time = now
        flight.output += output.tokens
        if output.finish:
            self._abandon(flight, finished=flight.stage is Stage.DECODE)
        flight.listener.on_output(output)
        if output.finish and flight.stage is not Stage.ENDED:
            self._end(flight, "ok")

    def _advance(self, flight: Flight, member: Member, message: m.ToRouter, now: float) -> None:
        """Takes the messages that move one attempt along."""
        placement = flight.placement
        assert placement is not None
        match message:
            case m.Issued(_, ticket, cached_tokens):
                flight.move(Stage.HANDOFF)
                if not flight.output:
                    flight.cached_tokens = cached_tokens
                if placement.decode.worker in self.fleet.members:
                    request = flight.request(placement.decode, now)
                    self._send(placement.decode, m.Generate(request, ticket))
                else:
                    self._discard(member, ticket)
                    self._retry(flight, "worker_lost", placement.decode.worker, None)
            case m.Computed() | m.Redeemed():
                self._send(placement.decode, message)
            case m.Redeem():
                self._send(placement.prefill, message)
            case m.Transferred(attempt):
                flight.move(Stage.DECODE)
                flight.transfer, flight.handoff_time = message, now
                self._send(placement.prefill, m.Cancel(attempt))
                self.scheduler.handed_off(placement.demand, message, now)
            case m.FellBack(_, reason):
                self.observer.fell_back(flight, reason)
                self._abandon(flight)
                self._enqueue(flight, splittable=False)
            case m.Failed(_, "refused", m.CONTESTED):
                self._retry(flight, "refused", None, None)
            case m.Failed(_, "refused", _):
                self.scheduler.refused(member.info.id, now)
                self._retry(flight, "refused", member.info.id, None)
            case m.Failed(_, "retry", reason):
                self._retry(flight, "failed", member.info.id, reason)
            case m.Failed(_, _, reason):
                self._fail(flight, ServingError(400, "invalid_request", reason))

    def _enqueue(self, flight: Flight, *, splittable: bool, avoid: str | None = None) -> None:
        if flight.stage is not Stage.QUEUED:
            flight.move(Stage.QUEUED)
        left = flight.sampling.max_tokens - len(flight.output)
        demand = flight.demand = Demand(
            attempt=next(self._attempts),
            tokens=[*flight.prompt, *flight.output] if flight.output else flight.prompt,
            max_tokens=left,
            salt=flight.salt,
            tier=flight.tier,
            arrival=flight.last_token_time or flight.arrival_time,
            splittable=splittable and left > 1,
            fingerprint=flight.fingerprint,
            avoid=frozenset([avoid] if avoid else []),
        )
        flight.silent = True
        self.flights[demand.attempt] = flight
        self.queued[flight] = None
        self._queued_tokens += len(flight.prompt)
        self.scheduler.submit(demand, self._loop.time())
        self._place_soon()

    def _dequeue(self, flight: Flight) -> None:
        del self.queued[flight]
        self._queued_tokens -= len(flight.prompt)

    def _place_soon(self) -> None:
        if self.queued and not self._placing:
            self._placing = True
            self._loop.call_soon(self._place)

    def _place(self) -> None:
        self._placing = False
        now = self._loop.time()
        for placement in self.scheduler.place(now):
            flight = self.flights[placement.demand.attempt]
            self._dequeue(flight)
            flight.placement = placement
            flight.placed_time = flight.placed_time or now
            seat = placement.prefill or placement.decode
            request = flight.request(seat, now)
            if placement.prefill is None:
                flight.path = "local"
                flight.move(Stage.DECODE)
                self._send(seat, m.Generate(request))
            else:
                flight.path = "split"
                flight.move(Stage.PREFILL)
                self._send(seat, m.Prefill(request))
                members = self.fleet.members  # either may be serving outside its own pool
                introduce(members[seat.worker], members[placement.decode.worker])

    def _retry(self, flight: Flight, reason: str, avoid: str | None, fault: str | None) -> None:
        """Starts a new attempt. `fault` says what went wrong, if the request may be to blame."""
        demand = flight.demand
        assert demand is not None
        if fault is not None and reason != "drain":
            gained = len(flight.prompt) + len(flight.output) - len(demand.tokens)
            flight.failures = 1 if gained >= PROGRESS_TOKENS else flight.failures + 1
            if flight.failures >= MAX_FAILURES:
                words = f"The request failed {MAX_FAILURES} times; the last time {fault}."
                self._fail(flight, ServingError(500, "retries_exhausted", words))
                return
        self.observer.retried(flight, reason)
        self._abandon(flight)
        self._enqueue(flight, splittable=demand.splittable, avoid=avoid)

    def _abandon(self, flight: Flight, *, finished: bool = False) -> None:
        """Takes the present attempt away from the scheduler and the workers."""
        demand, flight.demand = flight.demand, None
        if demand is None:
            return
        del self.flights[demand.attempt]
        if flight in self.queued:
            self._dequeue(flight)
        produced = len(flight.prompt) + len(flight.output) - len(demand.tokens)
        self.scheduler.withdraw(demand, produced, self._loop.time())
        if not finished:
            for seat in flight.seats():
                self._send(seat, m.Cancel(demand.attempt))
        self._place_soon()

    def _fail(self, flight: Flight, error: ServingError) -> None:
        if flight.stage is not Stage.ENDED:  # a listener may have closed it with its siblings
            self.close(flight, "error")
            flight.listener.on_error(error)

    def _end(self, flight: Flight, outcome: Outcome) -> None:
        flight.move(Stage.ENDED)
        flight.outcome = outcome
        self.observer.ended(flight)

    def _dismiss_drained(self) -> None:
        if draining := [member for member in self.fleet.members.values() if member.draining]:
            needed: set[str] = set()
            for flight in self.flights.values():
                if flight.placement and flight.stage is not Stage.QUEUED:
                    needed.update(
                        seat.worker for seat in (*flight.seats(), flight.placement.decode)
                    )
            for member in draining:
                if member.info.id not in needed:
                    member.link.send(m.Dismiss())

    def _discard(self, source: Member, ticket: Ticket) -> None:
        for partner in self.fleet.partners(source.info)[:1]:
            partner.link.send(m.Discard(ticket))

    def _send(self, seat: Seat | None, message: m.ToWorker) -> None:
        if seat is not None and (member := self.fleet.members.get(seat.worker)):
            member.link.send(message)
