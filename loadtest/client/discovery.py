"""Learns from a server itself which model it serves, and how it counts tokens."""

import asyncio
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from loadtest.client.endpoint import MODELS, Endpoint, RefusedError
from loadtest.client.prompts import OPENING, PLAIN_IDS, WORDS, Api, Body, Dialect, path_of
from loadtest.client.stream import Answer, StreamError
from protocol.errors import StartupError

GROUP_WORDS = 16
_NOT_ABOUT_THE_REQUEST = (401, 403, 429, 502, 503, 504)


class Served(NamedTuple):
    model: str
    context_tokens: int | None = None


async def find_model(endpoint: Endpoint, named: str | None) -> Served:
    """The named model, or else the first that the server lists."""
    try:
        listing = await endpoint.get(MODELS)
        models = {entry["id"]: entry.get("max_model_len") for entry in listing["data"]}
        model = named or str(next(iter(models)))
    except StreamError as error:
        if named and isinstance(error, RefusedError):
            return Served(named)
        raise _failure(endpoint, "cannot list the models of", error) from error
    except (TypeError, KeyError, StopIteration) as error:
        if named:
            return Served(named)
        raise StartupError(f"{endpoint.name} lists no model: name one with --model") from error
    context = models.get(model)
    return Served(model, context if isinstance(context, int) else None)


async def count_devices(endpoint: Endpoint) -> int | None:
    """What a Segue router reports. Other servers do not say."""
    try:
        status: Any = await endpoint.get("status")
        return sum(int(worker["devices"]) for worker in status["workers"]) or None
    except (StreamError, TypeError, KeyError, ValueError):
        return None


async def find_dialect(
    endpoint: Endpoint, model: str, api: Api | None, extra_body: Body
) -> Dialect:
    """The first API on which prompts come out exact, or else the first that works at all."""
    apis: list[Api] = [api] if api else ["chat", "completions", "token-ids"]
    inexact: list[Dialect] = []
    refusals: list[StreamError] = []
    for each in apis:
        if each == "completions" and inexact:
            continue  # the same words would be as inexact there
        try:
            dialect = await _accepted(endpoint, Dialect(model, each, extra_body=extra_body))
            dialect = dialect if each == "token-ids" else await _choose_words(endpoint, dialect)
        except StreamError as error:
            refusals.append(error)
            continue
        if dialect.tokens_per_word == 1:
            return dialect
        inexact.append(dialect)
    if not inexact:
        raise _failure(endpoint, "a first request failed at", refusals[0])
    return inexact[0]


async def _accepted(endpoint: Endpoint, usual: Dialect) -> Dialect:
    """Drops what the server refuses, and measures what it adds to a prompt."""
    content, tokens = ([*PLAIN_IDS[:8]], 8) if usual.api == "token-ids" else (OPENING, 0)
    strict = replace(usual, ignore_eos=False)
    dialects = [replace(usual, lists_ids=True)] if usual.api == "token-ids" else []
    dialects += [usual, strict, replace(strict, limit_field="max_completion_tokens")]
    refusals = []
    for dialect in dialects:
        try:
            return replace(dialect, overhead=await _count(endpoint, dialect, content) - tokens)
        except RefusedError as error:
            if error.status in _NOT_ABOUT_THE_REQUEST:
                raise _failure(endpoint, "a first request failed at", error) from error
            refusals.append(error)
    raise refusals[0]


async def _choose_words(endpoint: Endpoint, dialect: Dialect) -> Dialect:
    """Keeps the words that the server counts as one token each."""

    async def tokens_per_word(words: tuple[str, ...]) -> float:
        counted = await _count(endpoint, dialect, " ".join((OPENING, *words)))
        return (counted - dialect.overhead) / len(words)

    mean = await tokens_per_word(WORDS)
    if mean <= 0:
        raise StreamError("its usage does not grow with the prompt")
    if mean == 1 or mean > 1.5:  # then no group would be clean
        return replace(dialect, tokens_per_word=mean)
    groups = [WORDS[i : i + GROUP_WORDS] for i in range(0, len(WORDS), GROUP_WORDS)]
    costs = await asyncio.gather(*map(tokens_per_word, groups))
    words = [word for group, cost in zip(groups, costs, strict=True) if cost == 1 for word in group]
    if len(words) < GROUP_WORDS:
        return replace(dialect, tokens_per_word=mean)
    return replace(dialect, words=words)


async def _count(endpoint: Endpoint, dialect: Dialect, content: str | list[int]) -> int:
    body = dialect.body(dialect.asking(content), 1)
    answer = Answer()
    await endpoint.stream(path_of(body), msgspec.json.encode(body), answer)
    if answer.usage is None:
        raise StreamError("it streamed no usage, so tokens cannot be counted")
    return answer.usage.prompt_tokens


def _failure(endpoint: Endpoint, doing: str, error: StreamError) -> StartupError:
    denied = isinstance(error, RefusedError) and error.status in (401, 403)
    hint = " (give the key with --api-key)" if denied else ""
    return StartupError(f"{doing} {endpoint.name}: {endpoint.explain(error)}{hint}")
