"""Which ranks hold which prefixes. A set of ranks is an integer, with one bit for each."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from protocol.hashing import block_hashes, root_hash
from protocol.load import Cached

FRESH_SECONDS = 0.05  # for which a waiting job's match is not looked up again
BLOCKS_AT_ONCE = 8
SPAN_BLOCKS = 64  # further into a prompt
REMEMBERED_SPANS = 2048  # whose hashes are kept, for a shared prefix or a conversation's next turn

Depths = list[tuple[int, int]]  # leading tokens, and the ranks that hold just those; longest first


class Match:
    """How much of one prompt each rank holds."""

    __slots__ = ("_hashes", "_salt", "_tokens", "anywhere", "on_device", "time")

    def __init__(self, tokens: Sequence[int], salt: bytes) -> None:
        self._tokens = tokens
        self._salt = salt
        self._hashes: dict[int, list[bytes]] = {}  # by block size, as far as they were needed
        self.time = -math.inf
        self.on_device: Depths = []
        self.anywhere: Depths = []  # on the device or offloaded

    @property
    def longest(self) -> int:
        return self.anywhere[0][0] if self.anywhere else 0

    def held(self, bit: int) -> int:
        for tokens, ranks in self.anywhere:
            if ranks & bit:
                return tokens
        return 0

    def held_on_device(self, bit: int) -> int:
        for tokens, ranks in self.on_device:
            if ranks & bit:
                return tokens
        return 0

    def hashes(self, size: int) -> Iterator[list[bytes]]:
        """A few at a time, and only as far as the caller reads, since most prompts miss at once."""
        hashes = self._hashes.setdefault(size, [])
        yield hashes
        blocks = (len(self._tokens) - 1) // size  # the last token is always computed
        while (done := len(hashes)) < blocks:
            span = done > SPAN_BLOCKS and done + SPAN_BLOCKS <= blocks
            end = min(blocks, done + (SPAN_BLOCKS if span else BLOCKS_AT_ONCE if done else 1))
            parent = hashes[-1] if hashes else root_hash(self._salt)
            tokens = self._tokens[done * size : end * size]
            more = (
                _span_hashes(parent, tokens, size)
                if done
                else [*block_hashes(parent, tokens, size)]
            )
            hashes += more
            yield more


@dataclass(slots=True)
class _Span:
    tokens: Sequence[int] = ()
    hashes: list[bytes] = field(default_factory=list)


@functools.lru_cache(REMEMBERED_SPANS)
def _latest_span(parent: bytes, size: int) -> _Span:
    """What last followed `parent`, to be changed in place."""
    return _Span()


def _span_hashes(parent: bytes, tokens: Sequence[int], size: int) -> list[bytes]:
    span = _latest_span(parent, size)
    if span.tokens != tokens:
        span.tokens, span.hashes = tokens, list(block_hashes(parent, tokens, size))
    return span.hashes


class _Tier:
    def __init__(self) -> None:
        self.holders: dict[bytes, int] = {}
        self._held: defaultdict[int, set[bytes]] = defaultdict(set)  # by bit

    def change(self, bit: int, added: list[bytes], removed: list[bytes]) -> None:
        holders, held = self.holders, self._held[bit]
        held.update(added)
        held.difference_update(removed)
        for block in added:
            holders[block] = holders[block] | bit if block in holders else bit
        others = ~bit
        for block in removed:
            if rest := holders.pop(block, 0) & others:
                holders[block] = rest

    def drop(self, bit: int) -> None:
        self.change(bit, [], list(self._held[bit]))


class Prefixes:
    def __init__(self) -> None:
        self._device, self._offloaded = _Tier(), _Tier()
        self._block_sizes: Counter[int] = Counter()

    def add_rank(self, block_size: int) -> None:
        self._block_sizes[block_size] += 1

    def drop_rank(self, bit: int, block_size: int) -> None:
        self._block_sizes -= Counter([block_size])
        self._device.drop(bit)
        self._offloaded.drop(bit)

    def change(self, bit: int, changes: Cached) -> None:
        tier = self._offloaded if changes.offloaded else self._device
        tier.change(bit, changes.added, changes.removed)

    def look_up(self, match: Match, now: float) -> None:
        if now - match.time < FRESH_SECONDS:
            return
        match.time = now
        device = self._device.holders
        match.on_device = match.anywhere = self._depths(match, device, {})
        if offloaded := self._offloaded.holders:
            match.anywhere = self._depths(match, device, offloaded)

    def _depths(self, match: Match, first: dict[bytes, int], second: dict[bytes, int]) -> Depths:
        depths = []
        for size in self._block_sizes if first or second else ():
            ranks, done = -1, 0
            for span in chain(filter(None, match.hashes(size)), [[b""]]):
                # Caches evict a prefix last, so whoever holds a block holds those before it.
                if ranks & ~(first.get(span[-1], 0) | second.get(span[-1], 0)):
                    for index, block in enumerate(span, done):
                        still = ranks & (first.get(block, 0) | second.get(block, 0))
                        if index and still != ranks:
                            depths.append((index * size, ranks ^ still))
                        if not (ranks := still):
                            break
                if not ranks:
                    break
                done += len(span)
        return sorted(depths, reverse=True)
