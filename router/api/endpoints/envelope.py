"""What chat and text completions put around their choices."""

import time
from abc import abstractmethod
from typing import Any, ClassVar

from router.api.bodies.common import GenerationBody
from router.api.choice import Choice
from router.api.errors import describe
from router.api.exchange import encode, event, random_id
from router.api.generation import Writer, stage_times
from router.api.model import Model
from router.flight import ServingError

DONE = b"data: [DONE]\n\n"
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot spell


class CompletionWriter(Writer):
    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]  # the `object` of a whole reply
    CHUNK: ClassVar[str]

    def __init__(self, body: GenerationBody, model: Model) -> None:
        self._model = model
        self._n = body.n or 1
        self._list_tokens = bool(body.return_token_ids)
        options = body.stream_options
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and self._final_usage and options.continuous_usage_stats)
        self._opened: set[int] = set()  # the choices that have had a chunk
        self._head = {
            "id": self.ID_PREFIX + random_id(),
            "object": self.CHUNK if body.stream else self.WHOLE,
            "created": int(time.time()),
            "model": body.model or model.names[0],
        }
        self._chunk_start = b'data: %b,"choices":[' % encode(self._head)[:-1]

    @abstractmethod
    def _describe(self, choice: Choice, first: bool, whole: bool) -> dict[str, Any]:
        """The entry of `choices` for what has been gathered."""

    def whole(self, choices: list[Choice]) -> dict[str, Any]:
        entries = [self._entry(choice, True, True) for choice in choices]
        return {**self._head, "choices": entries, "usage": self._usage(choices)}

    def events(self, choice: Choice) -> bytes:
        first = choice.index not in self._opened
        if first:
            self._opened.add(choice.index)
        elif not (choice.pieces or choice.finish or choice.tokens):
            return b""
        entry = encode(self._entry(choice, first, False))
        if self._running_usage:
            return b'%b%b],"usage":%b}\n\n' % (
                self._chunk_start,
                entry,
                encode(self._usage([choice])),
            )
        return b"%b%b]}\n\n" % (self._chunk_start, entry)

    def closing(self, choices: list[Choice]) -> bytes:
        if not self._final_usage:
            return DONE
        flight = choices[0].flight
        stages = {name: round(seconds, 6) for name, seconds in stage_times(flight).items()}
        last = {"choices": [], "usage": self._usage(choices)}
        return event({**self._head, **last, "segue": {"path": flight.path, **stages}}) + DONE

    def failure(self, error: ServingError) -> bytes:
        return event({"error": describe(error)})

    def _entry(self, choice: Choice, first: bool, whole: bool) -> dict[str, Any]:
        entry = self._describe(choice, first, whole)
        choice.pieces.clear()
        if self._list_tokens:
            entry["token_ids"] = choice.tokens
            if first:
                entry["prompt_token_ids"] = list(choice.flight.prompt)
        if choice.tokens:
            choice.tokens, choice.logprobs = [], []
        return entry

    def _usage(self, choices: list[Choice]) -> dict[str, Any]:
        prompt = cached = completion = reasoning = 0
        for choice in choices[:: self._n]:
            prompt += len(choice.flight.prompt)
            cached += choice.flight.cached_tokens
        for choice in choices:
            completion += choice.count
            reasoning += choice.reasoning_count
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
