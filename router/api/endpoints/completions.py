"""/v1/completions."""

from collections.abc import Sequence
from typing import Any, cast

from protocol.messages import Logprob
from router.api.bodies.completions import CompletionBody
from router.api.choice import Choice
from router.api.endpoints.envelope import LEAST_LOGPROB, CompletionWriter
from router.api.errors import BadRequestError
from router.api.generation import Writer
from router.api.grammar.answers import answer_form
from router.api.grammar.frames import plain_recipe
from router.api.model import Model
from router.api.plan import Context, Plan, check_count, check_tokens, make_plan, tokenise
from router.api.text.decoding import Detokenizer

DEFAULT_MAX_TOKENS = 16  # OpenAI's


def prepare(body: CompletionBody, context: Context) -> tuple[Plan, Writer]:
    given = _prompts(body)
    check_count(len(given), body)
    if body.max_tokens == 0 and not body.echo:
        raise BadRequestError("max_tokens", "must be at least 1 without `echo`")
    prompts = [_tokens(prompt, body, context) for prompt in given]
    answer = answer_form(body)
    plan = make_plan(
        context,
        body,
        prompts,
        "prompt",
        1 if body.max_tokens == 0 else body.max_tokens,
        default_max_tokens=DEFAULT_MAX_TOKENS,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
        recipe=plain_recipe(answer) if answer else None,
    )
    plan.prompt_only = body.max_tokens == 0
    echoes = None
    if body.echo:
        echoes = [each if isinstance(each, str) else context.model.decode(each) for each in given]
    return plan, TextWriter(body, context.model, echoes)


def _prompts(body: CompletionBody) -> list[str | list[int]]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    kinds = set(map(type, body.prompt))
    if kinds == {int}:
        return [cast(list[int], body.prompt)]
    if int in kinds:
        raise BadRequestError("prompt", "mixes token ids with whole prompts")
    return cast(list[str | list[int]], body.prompt)


def _tokens(prompt: str | list[int], body: CompletionBody, context: Context) -> Sequence[int]:
    if isinstance(prompt, str):
        return tokenise(context, prompt, "prompt", body.add_special_tokens is not False)
    check_tokens(prompt, context.model, "prompt")
    return prompt


class TextWriter(CompletionWriter):
    ID_PREFIX = "cmpl-"
    WHOLE = CHUNK = "text_completion"

    def __init__(self, body: CompletionBody, model: Model, echoes: list[str] | None) -> None:
        super().__init__(body, model)
        self._echoes = echoes  # by prompt
        self._scored = body.logprobs is not None
        self._offsets: dict[int, tuple[int, Detokenizer]] = {}  # by choice: characters so far

    def _describe(self, choice: Choice, first: bool, whole: bool) -> dict[str, Any]:
        text = "".join(choice.pieces)  # type: ignore[arg-type]
        echo = self._echoes[choice.index // self._n] if first and self._echoes else None
        return {
            "index": choice.index,
            "text": text if echo is None else echo + text,
            "logprobs": self._logprobs(choice, echo is not None) if self._scored else None,
            "finish_reason": choice.finish,
        }

    def _logprobs(self, choice: Choice, echoed: bool) -> dict[str, Any]:
        tokens = choice.tokens
        scores: list[Logprob | None] = list(choice.logprobs)
        if echoed:
            tokens = [*choice.flight.prompt, *tokens]
            scores = [None, *(choice.prompt_logprobs or []), *scores]
        label = self._model.spellings.label
        return {
            "tokens": list(map(label, tokens)),
            "token_logprobs": [each and max(each.logprob, LEAST_LOGPROB) for each in scores],
            "top_logprobs": [
                each
                and {label(t): max(p, LEAST_LOGPROB) for t, p in [*each.top, (token, each.logprob)]}
                for token, each in zip(tokens, scores, strict=True)
            ],
            "text_offset": self._text_offsets(choice.index, tokens),
        }

    def _text_offsets(self, index: int, tokens: list[int]) -> list[int]:
        offset, text = self._offsets.get(index) or (0, Detokenizer(self._model.plain_spellings))
        offsets = []
        for token in tokens:
            offsets.append(offset)
            offset += len(text.add(token))
        self._offsets[index] = offset, text
        return offsets
