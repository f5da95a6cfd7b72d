"""What the scheduler is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from protocol.identity import Fingerprint


@dataclass(slots=True, eq=False)
class Demand:
    """One attempt's needs. A retry is a new demand."""

    attempt: int
    tokens: Sequence[int]  # the prompt and the output so far: what prefill must cover
    max_tokens: int  # the most that are left to generate
    salt: bytes
    tier: str | None  # the name of its class of targets; None is the default class
    arrival: float  # of the request, or of its last token when it is being resumed
    splittable: bool = True  # False when it must run on one worker
    fingerprint: Fingerprint | None = None  # a resumed request stays on its own
    avoid: frozenset[str] = field(default_factory=frozenset)  # used only if nothing else can serve


class Seat(NamedTuple):
    worker: str
    rank: int = 0


class Placement(NamedTuple):
    demand: Demand
    prefill: Seat | None  # None when `decode` computes the prompt too, whatever its pool
    decode: Seat
    ttft: float  # the request's targets, in seconds; infinite where there is none
    tpot: float
