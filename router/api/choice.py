"""One answer: a flight's tokens, turned into the pieces of a reply."""

import logging
from collections.abc import Sequence
from typing import Protocol

from protocol.messages import Logprob, Output
from protocol.request import Sampling
from router.api.errors import internal_error
from router.api.plan import Plan
from router.api.replies.pieces import Piece
from router.api.text.decoding import Detokenizer
from router.flight import Flight, ServingError

log = logging.getLogger(__name__)


class Owner(Protocol):
    def on_progress(self, choice: "Choice") -> None: ...

    def on_error(self, error: ServingError) -> None: ...


class Choice:
    """It gathers `pieces`, `tokens` and `logprobs` until a writer takes them.

    Tokens pass one at a time however they arrive, so a stream and a whole reply cannot differ.
    """

    __slots__ = (
        "_detokenizer", "_held", "_owner", "_plan", "count", "finish", "flight",
        "index", "logprobs", "parser", "pieces", "prompt_logprobs", "reasoning_count", "tokens",
    )  # fmt: skip

    def __init__(
        self,
        owner: Owner,
        plan: Plan,
        index: int,
        name: str,
        prompt: Sequence[int],
        sampling: Sampling,
    ) -> None:
        self.index = index
        self.flight = Flight(name, prompt, sampling, self, plan.salt, plan.tier)
        self.pieces: list[Piece] = []
        self.tokens: list[int] = []  # only if the plan keeps them
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] | None = None
        self.count = 0  # of the tokens that belong to the answer
        self.reasoning_count = 0
        self.finish: str | None = None
        self._owner = owner
        self._plan = plan
        self._detokenizer = Detokenizer(plan.spellings)
        self._held = ""  # the start, perhaps, of a stop string
        self.parser = plan.new_parser() if plan.new_parser else None

    def on_output(self, output: Output) -> None:
        try:
            if not self.count:
                self.prompt_logprobs = output.prompt_logprobs
            self._take(output)
            self._owner.on_progress(self)
        except Exception:  # it would otherwise close the worker's link, and hurt other requests
            log.exception("could not write the reply to request %s", self.flight.id)
            self._owner.on_error(internal_error())

    def on_error(self, error: ServingError) -> None:
        self._owner.on_error(error)

    def _take(self, output: Output) -> None:
        plan, tokens, finish = self._plan, output.tokens, output.finish
        if plan.prompt_only:
            self.finish = "length"
            return
        before = self.count
        silent_stop = finish == "stop" and not plan.keep_stop
        for token in tokens[:-1] if silent_stop else tokens:
            self.count += 1
            text = self._detokenizer.add(token)
            if plan.stops is not None:
                text = self._cut(text)
            if text:
                self._add(text)
            if self.finish:
                break
        else:
            self.count += silent_stop
            if finish:
                self.finish = finish
                if rest := self._held + self._detokenizer.end():
                    self._add(rest)
        if plan.keep_tokens:
            self.tokens += tokens[: self.count - before]
            self.logprobs += (output.logprobs or [])[: self.count - before]
        if self.finish and self.parser is not None:
            self.pieces += self.parser.end()
            if self.parser.calls.count and self.finish == "stop":
                self.finish = "tool_calls"

    def _cut(self, text: str) -> str:
        """The part of the text so far that can no longer belong to a stop string."""
        assert self._plan.stops is not None
        text, stop, self._held = self._plan.stops.split(self._held + text)
        while stop and self.count < self.flight.sampling.min_tokens:  # too early to count
            passed = text + stop[0]
            text, stop, self._held = self._plan.stops.split(stop[1:] + self._held)
            text = passed + text
        if stop:
            self.finish = "stop"
        return text + stop if self._plan.keep_stop else text

    def _add(self, text: str) -> None:
        if self.parser is None:
            self.pieces.append(text)
        else:
            was_reasoning = self.parser.reasoning
            self.pieces += self.parser.feed(text)
            self.reasoning_count += was_reasoning or self.parser.reasoning
