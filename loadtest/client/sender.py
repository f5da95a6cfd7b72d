"""Sends one run's requests, and turns each into a record."""

import re
import secrets
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import msgspec

from loadtest.client.endpoint import Endpoint
from loadtest.client.pacing import wait_until
from loadtest.client.prompts import Body, Dialect, answered, path_of
from loadtest.client.stream import Answer, StreamError
from loadtest.histogram import Histogram
from loadtest.records import Record
from loadtest.workload.items import Item

# Counts and ids would make every error of one kind a different text.
_PARTICULARS = re.compile(r"(?<!^HTTP )(?<![\w.])(?:[0-9a-f-]{8,}|\d+(?:\.\d+)?)\b")


class Prepared(NamedTuple):
    """A request that is ready before it is due, so that writing it adds no latency."""

    item: Item
    body: Body
    encoded: bytes
    prompt_tokens: int  # as intended, with the conversation so far


class Sender:
    def __init__(
        self, endpoint: Endpoint, dialect: Dialect, report: Callable[[Record], None]
    ) -> None:
        self.start = perf_counter()
        self.in_flight = 0
        self.lag = Histogram()  # from each request's due time to its sending
        self.inexact_prompts = self.short_answers = 0
        self._endpoint = endpoint
        self._dialect = dialect
        self._report = report
        self._salt = secrets.token_hex(8)  # no run finds another's prompts in a cache

    def prepare(self, item: Item, history: Body | None = None, earlier_tokens: int = 0) -> Prepared:
        body = self._dialect.request(item, self._salt, history)
        return Prepared(item, body, msgspec.json.encode(body), earlier_tokens + item.prompt_tokens)

    async def converse(self, request: Prepared, due: float) -> None:
        """Sends a request, and then each later turn of its conversation."""
        while True:
            answer = Answer()
            record = await self.send(request, due, answer)
            turn = request.item.then
            if turn is None:
                return
            if record.error:
                for skipped in turn.turns():
                    length = request.prompt_tokens + skipped.prompt_tokens
                    self._report(Record(record.due, length, error="an earlier turn failed"))
                return
            history = answered(request.body, answer, record.output_tokens)
            request = self.prepare(turn, history, record.prompt_tokens + record.output_tokens)
            due = await wait_until(perf_counter() + turn.at)

    async def send(self, request: Prepared, due: float, answer: Answer) -> Record:
        self.lag.add(perf_counter() - due)
        self.in_flight += 1
        try:
            record = await self._timed(request, due, answer)
        except StreamError as error:
            record = Record(
                due - self.start,
                request.prompt_tokens,
                latency=perf_counter() - due,
                error=_PARTICULARS.sub("N", self._endpoint.explain(error)),
            )
        self.in_flight -= 1  # not on cancellation, so that the unfinished can be counted
        self._report(record)
        return record

    async def _timed(self, request: Prepared, due: float, answer: Answer) -> Record:
        item, body = request.item, request.body
        await self._endpoint.stream(path_of(body), request.encoded, answer)
        # A server may accept ignore_eos and still stop where the model does, and say so.
        filled = set(answer.finish_reasons) == {"length"} and not item.may_stop
        prompt, cached, output = answer.counts(item.output_tokens if filled else 0)
        stated = item.body is None and request.prompt_tokens == item.prompt_tokens
        self.inexact_prompts += stated and prompt != item.prompt_tokens
        self.short_answers += not filled and not item.may_stop and output < item.output_tokens
        return Record(
            due=due - self.start,
            prompt_tokens=prompt,
            output_tokens=output,
            ttft=answer.first - due,
            latency=max(answer.last, answer.first) - due,
            gaps=answer.gaps,
            cached_tokens=cached,
            path=str(answer.segue.get("path", "")) or None,
            stages={
                name: time for name, time in answer.segue.items() if type(time) in (float, int)
            },
            choices=choices if isinstance(choices := body.get("n"), int) and choices > 0 else 1,
        )
