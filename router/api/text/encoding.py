"""Text to token ids, without tokenising a conversation's earlier turns again.

A tokenizer cuts text at its added tokens before it does anything else. So a text cut just before
such a token gives the same ids in segments as whole, and each segment can be remembered.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

from tokenizers import Tokenizer

from router.api.text.fast import Tokenise

CACHE_CHARS = 16 << 20  # about four million tokens, in 35 MB
ENTRY_CHARS = 128  # what an entry costs beyond its text
CHARS_PER_TOKEN = 8  # more than ordinary text has


class TooLongError(Exception):
    def __init__(self, at_least: int) -> None:
        self.at_least = at_least  # tokens


class Encoder:
    """Safe to call from any thread."""

    def __init__(self, tokenizer: Tokenizer, tokenise: Tokenise, template: str) -> None:
        self._encode = tokenise
        boundaries = [each for each in _boundaries(tokenizer) if each in template]
        self._boundary = re.compile("|".join(map(re.escape, boundaries)) or "(?!)")
        self._cache: OrderedDict[tuple[bytes, str], bytes] = OrderedDict()
        self._cached_chars = 0
        self._lock = threading.Lock()

    def encode(self, text: str, limit: int, *, add_special_tokens: bool) -> list[int]:
        """Raises `TooLongError` rather than tokenise far more than `limit` tokens."""
        self._check_length(text, limit)
        return self._encode(text, add_special_tokens)

    def encode_chat(self, text: str, limit: int, salt: bytes) -> Sequence[int]:
        """Like `encode`. Only callers with one salt share segments, as timing would show them."""
        cuts = [0, *(match.start() for match in self._boundary.finditer(text, 1)), len(text)]
        ids = array("i")
        for start, end in pairwise(cuts):
            if len(ids) > 2 * limit:
                raise TooLongError(len(ids))
            key = (salt, text[start:end])
            with self._lock:
                if (segment := self._cache.get(key)) is not None:
                    self._cache.move_to_end(key)
            if segment is None:
                segment = array("i", self.encode(key[1], limit, add_special_tokens=False)).tobytes()
                self._remember(key, segment)
            ids.frombytes(segment)
        return ids

    def _check_length(self, text: str, limit: int) -> None:
        chars = 2 * CHARS_PER_TOKEN * limit
        while chars < len(text):
            if (count := len(self._encode(text[:chars], False))) > 2 * limit:
                raise TooLongError(count)
            chars *= 2

    def _remember(self, key: tuple[bytes, str], segment: bytes) -> None:
        with self._lock:
            if key not in self._cache:
                self._cache[key] = segment
                self._cached_chars += len(key[1]) + ENTRY_CHARS
            while self._cached_chars > CACHE_CHARS:
                (_, text), _ = self._cache.popitem(last=False)
                self._cached_chars -= len(text) + ENTRY_CHARS


def _boundaries(tokenizer: Tokenizer) -> list[str]:
    """The added tokens at which the tokenizer cuts wherever they stand."""
    added = list(tokenizer.get_added_tokens_decoder().values())
    tails = {each.content[start:] for each in added for start in range(1, len(each.content))}
    inner = "\0".join(each.content[1:] for each in added)
    return [
        each.content
        for each in added
        if not (each.normalized or each.lstrip or each.single_word or each.content[0].isspace())
        # No other token can begin earlier and run into this one.
        and each.content not in inner
        and tails.isdisjoint(each.content[:end] for end in range(1, len(each.content)))
    ]
