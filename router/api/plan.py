"""A checked request, in the terms that every endpoint shares."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from protocol.request import Sampling
from router.api import limits
from router.api.access import Caller
from router.api.bodies.common import GenerationBody, ModelBody
from router.api.errors import BadRequestError, unsupported
from router.api.grammar.recipe import Recipe
from router.api.model import Model
from router.api.replies.parser import Parser
from router.api.text.decoding import Spellings
from router.api.text.encoding import TooLongError
from router.api.text.markers import Markers

SEED_MASK = 2**63 - 1
GREEDY_BELOW = 1e-5  # a temperature by which dividing could overflow


class Context(NamedTuple):
    """What a request is checked against."""

    model: Model
    caller: Caller
    max_length: int  # tokens


@dataclass(slots=True)
class Plan:
    prompts: Sequence[Sequence[int]]
    samplings: list[Sampling]  # by choice: `n` for each prompt
    salt: bytes
    tier: str | None
    stream: bool
    spellings: Spellings
    stops: Markers | None
    keep_stop: bool  # whether the stop string or token stays in the text
    keep_tokens: bool  # whether the reply lists the tokens, or their log-probabilities
    recipe: Recipe | None  # of the grammar that the samplings still need
    new_parser: Callable[[], Parser] | None = None
    prompt_only: bool = False  # the one token that an engine must draw is not wanted


def check_model(body: ModelBody, model: Model) -> None:
    if body.model and body.model not in model.names:
        problem = f"is not served here; ask for {model.names[0]}"
        raise BadRequestError("model", problem, "model_not_found", 404)


def check_supported(body: GenerationBody) -> None:
    fields = body.unsupported()
    if any(fields.values()):
        raise unsupported(next(name for name, value in fields.items() if value))


def check_tokens(tokens: Iterable[int], model: Model, param: str) -> None:
    if (highest := max(tokens, default=0)) >= model.vocabulary:
        problem = f"has token {highest}, outside the vocabulary of {model.vocabulary}"
        raise BadRequestError(param, problem)


def tokenise(context: Context, text: str, param: str, how: bytes | bool) -> Sequence[int]:
    """`how` is a chat's salt, or whether a plain text gets the tokenizer's special tokens."""
    encoder, limit = context.model.encoder, context.max_length
    try:
        if isinstance(how, bytes):
            tokens = encoder.encode_chat(text, limit, how)
        else:
            tokens = encoder.encode(text, limit, add_special_tokens=how)
    except TooLongError as error:
        raise _too_long(param, f"at least {error.at_least} tokens", limit) from None
    if context.model.has_spare_tokens:
        check_tokens(tokens, context.model, param)
    return tokens


def make_plan(
    context: Context,
    body: GenerationBody,
    prompts: Sequence[Sequence[int]],
    param: str,
    max_tokens: int | None,
    *,
    default_max_tokens: int | None = None,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
    recipe: Recipe | None = None,
) -> Plan:
    """`param` names the field that the prompts came from."""
    model = context.model
    shared = _sampling_fields(body, model, constrained=recipe is not None)
    default = default_max_tokens or model.defaults["max_new_tokens"] or context.max_length
    samplings = []
    for prompt in prompts:
        room = _room(prompt, max_tokens, context.max_length, param)
        length = max_tokens or min(max(default, body.min_tokens or 0), room)
        if (body.min_tokens or 0) > length:
            raise BadRequestError("min_tokens", f"is more than the {length} tokens allowed")
        for index in range(body.n or 1):
            seed = random.getrandbits(63) if body.seed is None else body.seed + index
            samplings.append(
                Sampling(
                    length,
                    seed & SEED_MASK,
                    logprobs=logprobs,
                    prompt_logprobs=prompt_logprobs,
                    **shared,
                )
            )
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    return Plan(
        prompts,
        samplings,
        context.caller.salt(body.cache_salt),
        context.caller.tier(body.service_tier),
        stream=bool(body.stream),
        spellings=model.spellings if body.skip_special_tokens is False else model.plain_spellings,
        stops=Markers(filter(None, stops)) if stops else None,
        keep_stop=bool(body.include_stop_str_in_output),
        keep_tokens=logprobs is not None or bool(body.return_token_ids),
        recipe=recipe,
    )


def check_count(prompts: int, body: GenerationBody) -> None:
    if not 0 < prompts * (body.n or 1) <= limits.FLIGHTS:
        problem = f"must come to between 1 and {limits.FLIGHTS} choices, counting `n` for each"
        raise BadRequestError("prompt", problem)


def _room(prompt: Sequence[int], max_tokens: int | None, limit: int, param: str) -> int:
    """The most tokens that can follow the prompt."""
    if not prompt:
        raise BadRequestError(param, "is empty")
    room = limit - len(prompt)
    if room < (max_tokens or 1):
        wanted = max_tokens or 1
        counts = f"{len(prompt) + wanted} tokens ({len(prompt)} of prompt and {wanted} of answer)"
        raise _too_long(param, counts, limit)
    return room


def _too_long(param: str, counts: str, limit: int) -> BadRequestError:
    # LangChain and LiteLLM know this error by the words "This model's maximum context length is".
    problem = (
        f"is too long. This model's maximum context length is {limit} tokens,"
        f" and the request needs {counts}"
    )
    return BadRequestError(param, problem, "context_length_exceeded")


def _sampling_fields(body: GenerationBody, model: Model, *, constrained: bool) -> dict[str, Any]:
    defaults = model.defaults
    temperature = defaults["temperature"] if body.temperature is None else body.temperature
    top_p = defaults["top_p"] if body.top_p is None else body.top_p
    top_k = defaults["top_k"] if body.top_k is None else body.top_k
    # Nothing but EOS can follow a finished grammar.
    stop_tokens = frozenset() if body.ignore_eos and not constrained else model.eos
    if body.stop_token_ids:
        check_tokens(body.stop_token_ids, model, "stop_token_ids")
        stop_tokens = stop_tokens.union(body.stop_token_ids)
    return {
        "temperature": float(temperature) if min(temperature, top_p) >= GREEDY_BELOW else 0.0,
        "top_p": float(top_p) or 1.0,
        "top_k": top_k if 0 < top_k < model.vocabulary else 0,
        "min_p": float(defaults["min_p"]) if body.min_p is None else body.min_p,
        "presence_penalty": body.presence_penalty or 0.0,
        "frequency_penalty": body.frequency_penalty or 0.0,
        "repetition_penalty": body.repetition_penalty or float(defaults["repetition_penalty"]),
        "logit_bias": _logit_bias(body.logit_bias, model) if body.logit_bias else None,
        "stop_token_ids": stop_tokens,
        "min_tokens": body.min_tokens or 0,
    }


def _logit_bias(given: dict[str, float], model: Model) -> dict[int, float]:
    if not all(key.isdecimal() and len(key) <= 10 for key in given):
        raise BadRequestError("logit_bias", "must have token ids as its keys")
    bias = {int(key): value for key, value in given.items()}
    check_tokens(bias, model, "logit_bias")
    return bias
