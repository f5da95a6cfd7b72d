"""Decides which pool each worker serves in, among workers that can serve in either.

Every step has a fixed cost, and a worker with decodes must step at the TPOT target. So under
pressure the decodes are gathered on as few workers as can hold them, and the rest only prefill.
Two workers share them instead, since one would be left with them all when the prompts run out.
Nearly all inputs are workers' reports, so routers agree without talking.
"""

import math

from protocol.identity import Pool
from router.scheduling.rank import DECODE_SHARE, Rank

REVIEW_SECONDS = 0.25
SMOOTHING_SECONDS = 2.0
CALM_SECONDS = 60.0  # without a queue, after which decode workers return to their own pool
TIME_FILL = 0.75  # that decodes may take of their workers; the rest absorbs bursts
MEMORY_FILL = 0.5  # the rest is for long prompts and cached prefixes
RELEASE_SHARE = 0.9  # a decode worker leaves only if the others would be no fuller than this


class Pools:
    """For one group of workers that can exchange KV."""

    def __init__(self) -> None:
        self._decoding = 0.0  # ranks that the decodes need
        self._prefilling = 0  # the most prompts at once, in progress or waiting, since `_since`
        self._since = self._time = self._crowded = -math.inf

    def review(self, workers: list[list[Rank]], waiting: int, now: float) -> list[Pool]:
        """A pool for each of `workers`, of which the first always decodes."""
        ranks = [rank for worker in workers for rank in worker]
        needed = sum(map(_decode_share, ranks))
        keep = math.exp((self._time - now) / SMOOTHING_SECONDS)
        self._decoding = keep * self._decoding + (1 - keep) * needed
        self._time = now
        busy = sum(rank.load.prefill_tokens > 0 for rank in ranks)
        prefilling = waiting + busy
        if prefilling >= self._prefilling or now - self._since > CALM_SECONDS:
            self._prefilling, self._since = min(prefilling, len(ranks)), now
        if busy and prefilling > 1:  # a prompt also waits for a moment when it has just arrived
            self._crowded = now
        if len(workers) == 2 and now - self._crowded < CALM_SECONDS:
            return ["decode", "decode"]

        pools: list[Pool] = ["decode"]
        before = len(workers[0])  # ranks
        for worker in workers[1:]:
            first = worker[0]
            share = RELEASE_SHARE if first.pool == "decode" else 1.0
            wanted = self._decoding > share * before
            spared = self._prefilling > len(ranks) - before - len(worker)
            stays = first.worker.pool == "decode" and not spared
            pools.append("decode" if wanted or stays else "prefill")
            before += len(worker)
        return pools


def _decode_share(rank: Rank) -> float:
    """How much of a rank its decodes would fill, in the largest batch that meets their target."""
    load, costs = rank.load, rank.costs
    if not (load.decoding and load.step_seconds and load.tpot < math.inf):
        return 0.0
    step = DECODE_SHARE * load.tpot
    # The same tokens a second in longer steps means more requests at once.
    scale = step / load.step_seconds
    decodes, context = scale * load.decoding, scale * load.context_tokens
    attention, spare = context * costs.context, step - costs.fixed
    if spare <= costs.weights:
        return 1.0
    return max(
        (decodes * costs.token + attention) / spare / TIME_FILL,
        attention / (spare - costs.weights) / TIME_FILL,
        load.context_tokens / rank.capacity / MEMORY_FILL,
        load.decoding / rank.worker.engine.max_sequences / TIME_FILL,
    )
