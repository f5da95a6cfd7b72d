"""Writes requests whose prompts have a stated number of tokens, without a tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from loadtest.client.endpoint import CHAT, COMPLETIONS
from loadtest.client.stream import Answer
from loadtest.workload.items import Item, draws, token_ids

Api = Literal["chat", "completions", "token-ids"]
Body = dict[str, Any]

# After a space, each is one token to nearly every tokenizer. The server's own count confirms it.
_WORDS = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work number night
    point home water room mother area money story fact month lot right study book eye job word
    business issue side kind head house service friend father power hour game line end member law
    car city name team minute idea body back parent face level office door health person art war
    history party result change morning reason girl moment air teacher force food music market
    sense plan interest death effect class control care field role effort rate heart show leader
    light voice wife mind price report son view town road arm value action model season tax
    position player record paper space ground form event matter center site project star table
    need court oil cost figure street image phone data picture piece land product doctor wall
    news test movie north love support step baby type film tree source hair window good new first
    last long great little own other old big high small large next early young few public bad same
    able human local late hard major better strong whole free true full special easy clear recent
    open red short single common black white green blue dark cold hot make know take see come think
    look want give use find tell ask seem feel try leave call keep help talk turn start hear play
    run move live bring write sit stand lose pay meet learn lead watch follow stop speak read grow
    walk win offer buy wait serve send build stay fall cut reach
"""
WORDS = tuple(_WORDS.split())
OPENING = "Say"  # templates trim a leading space, which would change the first word's tokens
PLAIN_IDS = range(35, 94)  # in every vocabulary, and in most they are ASCII characters
MARK_WORDS = 4  # put before a file's own prompts, so that no earlier run has cached them


@dataclass(frozen=True)
class Dialect:
    """How one server must be asked."""

    model: str
    api: Api
    limit_field: str = "max_tokens"
    ignore_eos: bool = True
    lists_ids: bool = False  # asks for the answer's ids, since some tokens have no text
    overhead: int = 0  # tokens that the template and the opening add to a prompt
    words: Sequence[str] = WORDS
    tokens_per_word: float = 1.0
    extra_body: Body = field(default_factory=dict)

    def request(self, item: Item, salt: str, history: Body | None = None) -> Body:
        """The body for a turn. `history` is what `answered` made of the previous one."""
        if item.body is not None:
            own = item.body if history else self._marked(item.body, f"{salt} {item.lap}")
        else:
            tokens = item.prompt_tokens - (0 if history else self.overhead)
            own = self.asking(self._content(item, salt, tokens))
        if history:
            own = own | {key: before + own[key] for key, before in history.items()}
        return self.body(own, item.output_tokens, item.may_stop)

    def asking(self, content: str | list[int]) -> Body:
        if self.api == "chat":
            return {"messages": [{"role": "user", "content": content}]}
        return {"prompt": content}

    def body(self, own: Body, output_tokens: int, may_stop: bool = False) -> Body:
        body = own | {"model": self.model, "stream": True}
        body["stream_options"] = {"include_usage": True}
        if output_tokens:
            body[self.limit_field if "messages" in own else "max_tokens"] = output_tokens
        if self.ignore_eos and not may_stop:
            body["ignore_eos"] = True
        if self.lists_ids:
            body["return_token_ids"] = True
        return body | self.extra_body

    def _content(self, item: Item, salt: str, tokens: int) -> str | list[int]:
        if self.api == "token-ids":
            return token_ids(item, salt, PLAIN_IDS)[: max(tokens, 1)]
        words = max(round(tokens / self.tokens_per_word), 0)
        return OPENING + self._spell(draws(item, salt)[:words])

    def _marked(self, body: Body, salt: str) -> Body:
        mark = self._spell(draws(Item(0.0, MARK_WORDS, 0), salt)).strip() + "\n"
        if "messages" not in body:
            return body | {"prompt": mark + body["prompt"]}
        first, *rest = body["messages"]
        content = first.get("content") or ""
        marked = (
            [{"type": "text", "text": mark}, *content]
            if isinstance(content, list)
            else f"{mark}{content}"
        )
        return body | {"messages": [first | {"content": marked}, *rest]}

    def _spell(self, numbers: NDArray[np.uint32]) -> str:
        return self._table[numbers % len(self.words)].tobytes().translate(None, b"\0").decode()

    @cached_property
    def _table(self) -> NDArray[np.bytes_]:
        return np.array([f" {word}" for word in self.words], dtype=np.bytes_)


def path_of(body: Body) -> str:
    return CHAT if "messages" in body else COMPLETIONS


def answered(body: Body, answer: Answer, tokens: int) -> Body:
    """The conversation so far, with the server's real answer, which its cache may hold."""
    text = "".join(answer.text)
    if "messages" in body:
        return {"messages": [*body["messages"], {"role": "assistant", "content": text}]}
    if isinstance(prompt := body["prompt"], str):
        return {"prompt": prompt + text}
    return {"prompt": prompt + (answer.token_ids or [PLAIN_IDS[0]] * tokens)}
