"""Reads one streamed answer, and notes when its tokens arrived."""

from array import array
from collections.abc import Callable
from typing import Any

import msgspec


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: int | None = 0
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    segue: dict[str, Any] | None = None


_decode = msgspec.json.Decoder(_Chunk).decode
_GIVEN_UP = ("abort", "error", "cancelled")
MAX_EVENT_BYTES = 1 << 24


class StreamError(Exception):
    """Why a request counts as a miss."""


class Answer:
    """Is fed a response's bytes. It has no I/O and no clock."""

    def __init__(self, on_first_token: Callable[[], None] | None = None) -> None:
        self.first = 0.0  # when the first token arrived
        self.last = 0.0
        self.gaps = array("d")  # of the first choice
        self.text: list[str] = []
        self.token_ids: list[int] = []  # of the first choice, if the server lists them
        self.finish_reasons: list[str] = []
        self.usage: _Usage | None = None
        self.segue: dict[str, Any] = {}  # Segue's account: the path, and each stage's seconds
        self._previous = 0.0
        self._reasoned = False
        self._partial = b""
        self._on_first_token = on_first_token

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > MAX_EVENT_BYTES:
            raise StreamError("malformed stream: an event never ends")
        for line in lines:
            if line[:5] == b"data:":
                try:
                    chunk = _decode(line[5:])
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    if line[5:].strip() in (b"[DONE]", b""):
                        continue
                    raise StreamError("malformed stream: an event is not a chunk") from error
                self._take(chunk, now)

    def _take(self, chunk: _Chunk, now: float) -> None:
        if chunk.error:
            raise StreamError(f"error event: {message_in(chunk.error)}")
        self.usage = chunk.usage or self.usage
        self.segue = chunk.segue or self.segue
        for choice in chunk.choices or ():
            delta = choice.delta
            if text := delta.content if delta else choice.text:
                self.text.append(text)
                self._delivered(choice, now)
            elif delta and (delta.reasoning_content or delta.reasoning):
                self._reasoned = True
                self._delivered(choice, now)
            elif choice.token_ids or (delta and (delta.tool_calls or delta.refusal)):
                self._delivered(choice, now)
            if choice.token_ids and not choice.index:
                self.token_ids += choice.token_ids
            if choice.finish_reason:
                # The last token, such as an end of sequence, often has no text.
                self.finish_reasons.append(choice.finish_reason)
                self.last = now

    def _delivered(self, choice: _Choice, now: float) -> None:
        if not self.first:
            self.first = now
            if self._on_first_token:
                self._on_first_token()
        if not choice.index:
            if self._previous:
                self.gaps.append(now - self._previous)
            self._previous = now

    def counts(self, asked: int) -> tuple[int, int, int]:
        """The prompt's, the cached and the streamed tokens of a whole answer."""
        if not self.first:
            raise StreamError("empty answer")
        if not self.finish_reasons:
            raise StreamError("cut off: no finish reason")
        if reason := next((each for each in self.finish_reasons if each in _GIVEN_UP), None):
            raise StreamError(f"cut off: finish reason {reason}")
        usage = self.usage
        if usage is None or usage.completion_tokens < 1:
            raise StreamError("cut off: no usage")
        if usage.completion_tokens < asked:
            raise StreamError("cut off: fewer tokens than were asked for")
        cached = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
        # Reasoning that was never streamed came before the first token, so it is part of TTFT.
        reasoning = (usage.completion_tokens_details or _Details()).reasoning_tokens or 0
        hidden = 0 if self._reasoned else reasoning
        return usage.prompt_tokens, cached, max(usage.completion_tokens - hidden, 1)


def message_in(error: Any) -> str:
    """The words of an error, however a server nests them."""
    while isinstance(error, dict) and (key := next((k for k in _NESTS if k in error), None)):
        error = error[key]
    return str(error)


_NESTS = ("error", "message", "detail")
