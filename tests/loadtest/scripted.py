"""An OpenAI-compatible server whose timing and faults are known in advance."""

import asyncio
import contextlib
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

TEMPLATE_TOKENS = 3  # for each message


@dataclass
class Exchange:
    body: dict
    prompt_tokens: int
    arrived: float
    deliveries: list = field(default_factory=list)  # when each chunk of tokens was really sent


@dataclass
class ScriptedServer:
    ttft: float = 0.1
    tpot: float = 0.02
    per_chunk: int = 1  # after the first token
    word: str = " tok"  # each token's text
    reasoning: int = 0  # tokens streamed as reasoning before the content
    reasoning_field: str = "reasoning_content"
    hidden_reasoning: int = 0  # tokens that only the usage shows
    serial: bool = False  # prefills take turns, so that it holds 1 / ttft requests a second
    slots: int = 1_000_000  # answers made at once
    fault: Callable = lambda exchange: None
    count: Callable = lambda text: len(text.split())
    refuses: tuple = ()  # fields, and "messages" or "prompt" for a whole API
    model: str = "scripted"
    context: int | None = None
    key: str | None = None
    segue: dict | None = None
    exchanges: list = field(default_factory=list)  # without the client's one-token probes
    most_at_once: int = 0
    _at_once: int = 0
    _prefill_free: float = 0.0

    def runner(self):
        self._slots = asyncio.Semaphore(self.slots)
        app = web.Application(client_max_size=1 << 26)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_post("/v1/completions", self._complete)
        return web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

    async def _models(self, request):
        given = request.headers.get("Authorization")
        if self.key and given != f"Bearer {self.key}":
            return web.json_response({"error": {"message": f"bad key {given}"}}, status=401)
        return web.json_response({"data": [{"id": self.model, "max_model_len": self.context}]})

    async def _complete(self, request):
        arrived = asyncio.get_running_loop().time()
        body = await request.json()
        if refused := set(self.refuses) & set(body):
            return web.json_response({"error": {"message": f"unknown {refused}"}}, status=400)
        exchange = Exchange(body, self._prompt_tokens(body), arrived)
        tokens = body.get("max_tokens") or body.get("max_completion_tokens") or 7
        fault = None
        if tokens > 1:
            self.exchanges.append(exchange)
            fault = self.fault(exchange)
        if isinstance(fault, web.Response):
            return fault
        self._at_once += 1
        self.most_at_once = max(self.most_at_once, self._at_once)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                async with self._slots:
                    await self._stream(request, response, exchange, tokens, fault)
        finally:
            self._at_once -= 1
        return response

    def _prompt_tokens(self, body):
        if "messages" in body:
            return sum(TEMPLATE_TOKENS + self.count(str(m["content"])) for m in body["messages"])
        prompt = body["prompt"]
        return len(prompt) if isinstance(prompt, list) else 1 + self.count(prompt)

    async def _stream(self, request, response, exchange, tokens, fault):
        loop = asyncio.get_running_loop()
        chat = "messages" in exchange.body

        async def event(**chunk):
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        async def choice(name, text, finish_reason=None, ids=()):
            said = {"delta": {name: text}} if chat else {"text": text}
            if exchange.body.get("return_token_ids"):
                said["token_ids"] = list(ids)
            await event(choices=[{"index": 0, **said, "finish_reason": finish_reason}])

        await choice("content", "")  # as servers announce the role, before any token
        first = (max(loop.time(), self._prefill_free) if self.serial else loop.time()) + self.ttft
        self._prefill_free = first
        tokens = {"empty": 0, "short": tokens // 2, "stop": tokens // 2}.get(fault, tokens)
        sent = 0
        while sent < tokens:
            size = min(self.per_chunk, tokens - sent) if sent else 1
            name = self.reasoning_field if sent < self.reasoning else "content"
            sent += size
            await asyncio.sleep(first + (sent - 1) * self.tpot - loop.time())
            exchange.deliveries.append(loop.time())
            await choice(name, self.word * size, ids=range(sent - size, sent))
            if fault == "hang":
                await asyncio.Event().wait()
            if fault == "reset":
                return request.transport.abort()
            if fault == "error event":
                return await event(error={"message": "worker 17 died"})
            if fault == "garbage":
                return await response.write(b"data: {oops\n\n")
            if fault == "ends early":
                return await response.write(b"data: [DONE]\n\n")
        await choice("content", "", fault if fault in ("abort", "stop") else "length")
        if fault != "no usage":
            usage = {
                "prompt_tokens": exchange.prompt_tokens,
                "completion_tokens": tokens + self.hidden_reasoning,
                "completion_tokens_details": {
                    "reasoning_tokens": self.reasoning + self.hidden_reasoning
                },
            }
            await event(choices=[], usage=usage, segue=self.segue)
        return await response.write(b"data: [DONE]\n\n")


@contextlib.contextmanager
def listening(server):
    """Serves in real time from a thread, and yields the URL."""
    loop = asyncio.new_event_loop()

    async def start():
        runner = server.runner()
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        return runner

    runner = loop.run_until_complete(start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(30)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
