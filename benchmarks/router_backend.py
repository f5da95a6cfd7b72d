"""Stands in for the vLLM servers behind vllm-router: `python -m ... PORT SECONDS_PER_STEP`."""

import asyncio
import sys

import msgspec
import uvloop
from aiohttp import web

_HEAD = {"id": "chatcmpl-0123456789abcdef01234567", "created": 0, "model": "bench"}
_CHOICE = {"index": 0, "text": " word", "delta": {"content": " word"}, "finish_reason": None}
EVENT = b"data: %b\n\n" % msgspec.json.encode({**_HEAD, "choices": [_CHOICE]})
LAST_EVENT = EVENT.replace(b"null", b'"length"')
WHOLE = msgspec.json.encode(
    {**_HEAD, "choices": [_CHOICE], "kv_transfer_params": {"do_remote_prefill": True}}
)


class Backend:
    """Gives every stream a token at each step, as an engine does."""

    def __init__(self, step: float) -> None:
        self._step = step
        self._next: asyncio.Future[None] | None = None

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read())
        if not body.get("stream"):
            return web.Response(body=WHOLE, content_type="application/json")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for left in range(body["max_tokens"], 0, -1):
            await self._next_step()
            await response.write(EVENT if left > 1 else LAST_EVENT)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    def _next_step(self) -> asyncio.Future[None]:
        if self._next is None or self._next.done():
            loop = asyncio.get_running_loop()
            self._next = loop.create_future()
            loop.call_later(self._step, self._next.set_result, None)
        return self._next


async def healthy(request: web.Request) -> web.Response:
    return web.json_response({})


if __name__ == "__main__":
    app = web.Application(client_max_size=1 << 26)
    app.router.add_post("/v1/{rest:.*}", Backend(float(sys.argv[2])).complete)
    app.router.add_get("/{rest:.*}", healthy)
    port, loop = int(sys.argv[1]), uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, print=None, loop=loop)
