"""One answer in progress, from submission to its last token."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, Protocol, cast

from protocol.identity import Fingerprint
from protocol.messages import Output, Transferred
from protocol.request import Request, Sampling
from router.scheduling.demand import Demand, Placement, Seat

Path = Literal["split", "local"]
Outcome = Literal["ok", "cancelled", "rejected", "error"]


class ServingError(Exception):
    """Why a request was refused or could not finish, in words for the client."""

    def __init__(self, status: int, code: str, message: str, retry_after: int | None = None):
        super().__init__(message)
        self.status = status  # HTTP
        self.code = code
        self.retry_after = retry_after  # seconds


class Listener(Protocol):
    """Hears one flight. Called on the event loop, never from inside `submit`."""

    def on_output(self, output: Output) -> None:
        """The next tokens, each exactly once and in order, whatever happens to the workers."""

    def on_error(self, error: ServingError) -> None:
        """The flight has ended without finishing."""


class Stage(StrEnum):
    QUEUED = "queued"
    PREFILL = "prefill"  # a prefill worker has it, and has issued no ticket yet
    HANDOFF = "handoff"  # both workers have it
    DECODE = "decode"  # one worker has it, and will finish it
    ENDED = "ended"


# Any attempt can fail and go back to the queue.
NEXT_STAGES = {
    Stage.QUEUED: {Stage.PREFILL, Stage.DECODE, Stage.ENDED},
    Stage.PREFILL: {Stage.HANDOFF, Stage.QUEUED, Stage.ENDED},
    Stage.HANDOFF: {Stage.DECODE, Stage.QUEUED, Stage.ENDED},
    Stage.DECODE: {Stage.QUEUED, Stage.ENDED},
    Stage.ENDED: set(),
}


@dataclass(slots=True, eq=False)
class Flight:
    """The API fills in the first group of fields; the dispatcher keeps the rest."""

    id: str  # the request's, for logs and traces; the choices of one request share it
    prompt: Sequence[int]  # a list, or an array, which is far quicker to join and to send
    sampling: Sampling
    listener: Listener
    salt: bytes = b""
    tier: str | None = None
    traceparent: str | None = None  # the client's header, unchecked

    stage: Stage = Stage.QUEUED
    output: list[int] = field(default_factory=list)
    demand: Demand | None = None  # of the present attempt
    placement: Placement | None = None  # of the latest attempt that was placed
    fingerprint: Fingerprint | None = None  # of the workers that gave its tokens so far
    silent: bool = True  # whether the present attempt has yet to give a token
    path: Path = "local"
    cached_tokens: int = 0
    transfer: Transferred | None = None
    failures: int = 0  # attempts lost since the answer last made progress
    outcome: Outcome | None = None

    # On the event loop's clock; None until it has happened.
    arrival_time: float = 0.0  # the API may set it, so that tokenising counts
    placed_time: float | None = None
    first_token_time: float | None = None
    handoff_time: float | None = None  # when the decode worker had the KV
    last_token_time: float | None = None
    worst_gap: float = 0.0  # the longest wait between two outputs, in seconds

    def move(self, stage: Stage) -> None:
        if stage not in NEXT_STAGES[self.stage]:
            raise AssertionError(f"a flight cannot go from {self.stage} to {stage}")
        self.stage = stage

    def seats(self) -> list[Seat]:
        """Where the present attempt has a job."""
        placement, seats = self.placement, []
        if placement and placement.prefill and self.stage in (Stage.PREFILL, Stage.HANDOFF):
            seats.append(placement.prefill)
        if placement and self.stage in (Stage.HANDOFF, Stage.DECODE):
            seats.append(placement.decode)
        return seats

    def request(self, seat: Seat, now: float) -> Request:
        """The present attempt, as the worker at `seat` is to hear it."""
        assert self.placement is not None
        demand = self.placement.demand
        return Request(
            attempt=demand.attempt,
            prompt=cast(list[int], self.prompt),  # as it is once it has crossed the link
            output=list(demand.tokens[len(self.prompt) :]),
            sampling=self.sampling,
            salt=self.salt,
            ttft=demand.arrival + self.placement.ttft - now,
            tpot=self.placement.tpot,
            rank=seat.rank,
        )
