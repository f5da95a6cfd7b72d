"""The routers that are compared, each on a core of its own in front of simulated workers."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import peers
from benchmarks.router_load import CHAT, MODEL_NAME, request
from protocol.model_files import locate
from protocol.settings import ModelSettings
from segue.layout import free_ports

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 131_072
_LOOPBACK = ("EVENT_PLANE", "HTTP_RPC", "TCP_RESPONSE_STREAM", "TCP_RPC", "SYSTEM")
ROUTER_CORE, OTHER_CORE = sorted(os.sched_getaffinity(0))[:2]


class Router(NamedTuple):
    url: str
    pid: int
    merges: bool = False  # whether a short answer's tokens may all share one event

    def cpu(self) -> float:
        """Seconds, in the kernel and out of it, over all its threads."""
        return time.clock_gettime((~self.pid << 3) | 2)  # Linux's id for a process's CPU clock

    def memory(self) -> int:
        return int(psutil.Process(self.pid).memory_info().rss)


@contextlib.contextmanager
def model_folder() -> Iterator[Path]:
    """A real tokenizer and chat template, with a long context."""
    source = locate(ModelSettings.model_validate({"model": TOKENIZER}), weights=False)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path in source.glob("*.json"):
            shutil.copyfile(path, folder / path.name)
        for file, key in (
            ("config.json", "max_position_embeddings"),
            ("tokenizer_config.json", "model_max_length"),
        ):
            values = json.loads((folder / file).read_bytes())
            (folder / file).write_text(json.dumps(values | {key: CONTEXT}))
        yield folder


@contextlib.contextmanager
def segue(
    folder: Path, paced: bool, *router_options: str, workers: Sequence[str] = ()
) -> Iterator[Router]:
    """`paced` workers take about as long as an 8B model on a GPU; the others take no time."""
    port, *worker_ports = free_ports(3)
    command = [sys.executable, "-m", "segue"]
    with contextlib.ExitStack() as stack:
        for pool, own in zip(("prefill", "decode"), worker_ports, strict=True):
            options = ["--engine", "timed", "--timed-speedup", "1" if paced else "inf", *workers]
            worker = [*command, f"{pool}-worker", str(folder), "--worker-port", str(own), *options]
            _start(stack, OTHER_CORE, worker, own, {})
        addresses = ",".join(f"127.0.0.1:{own}" for own in worker_ports)
        options = ["--workers", addresses, "--min-workers", "2", "--served-model-name", MODEL_NAME]
        router = [*command, "router", str(folder), "--port", str(port), *options, *router_options]
        server = _start(stack, ROUTER_CORE, router, port, {})
        peers.wait_for(server, "/ready", 120)
        yield Router(server.url, server.pid, merges="split" not in router_options)


@contextlib.contextmanager
def dynamo(folder: Path, paced: bool, tokenizer: str = "fastokens") -> Iterator[Router]:
    """Its frontend with KV routing, before one prefill and one decode mocker."""
    (port,) = free_ports(1)
    python = [str(peers.programs("routers") / "python"), "-m"]
    planes = ["--discovery-backend", "file", "--request-plane", "tcp", "--event-plane", "zmq"]
    with contextlib.ExitStack() as stack:
        variables = {f"DYN_{name}_HOST": "127.0.0.1" for name in _LOOPBACK} | {
            "DYN_FILE_KV": stack.enter_context(tempfile.TemporaryDirectory()),
            "DYN_LOG": "error",
            "DYN_TOKENIZER_CACHE": "1",
            "HF_HUB_OFFLINE": "1",
        }
        mocker = [*python, "dynamo.mocker", *planes, "--model-path", str(folder)]
        mocker += ["--model-name", MODEL_NAME, "--speedup-ratio", "1" if paced else "1000000"]
        for pool in ("prefill", "decode"):
            _start(stack, OTHER_CORE, [*mocker, "--disaggregation-mode", pool], port, variables)
        frontend = [*python, "dynamo.frontend", *planes, "--router-mode", "kv"]
        frontend += ["--http-host", "127.0.0.1", "--http-port", str(port), "--tokenizer", tokenizer]
        yield _answering(_start(stack, ROUTER_CORE, frontend, port, variables))


@contextlib.contextmanager
def vllm_router(folder: Path, paced: bool, split: bool) -> Iterator[Router]:
    with contextlib.ExitStack() as stack:
        urls = []
        for port in free_ports(1 + split):
            backend = [sys.executable, "-m", "benchmarks.router_backend", str(port)]
            server = _start(stack, OTHER_CORE, [*backend, "0.008" if paced else "0"], port, {})
            peers.wait_for(server)
            urls.append(server.url)
        pools = ["--vllm-pd-disaggregation", "--prefill", urls[0], "--decode", urls[-1]]
        options = pools if split else ["--worker-urls", *urls]
        yield _answering(stack.enter_context(peers.vllm_router(*options, cores=[ROUTER_CORE])))


def _start(
    stack: contextlib.ExitStack,
    core: int,
    command: list[str],
    port: int,
    variables: Mapping[str, str],
) -> peers.Server:
    pinned = ["taskset", "-c", str(core), *command]
    return stack.enter_context(peers.run(pinned, port, variables, wait=False))


def _answering(server: peers.Server) -> Router:
    """Waits for an answer, since these peers are healthy before they have workers."""
    path, body = request(CHAT, "Hello", 2)
    ask = urllib.request.Request(server.url + path, body, {"content-type": "application/json"})
    for _ in range(240):
        with contextlib.suppress(OSError), urllib.request.urlopen(ask, timeout=10) as response:
            if b"[DONE]" in response.read():
                time.sleep(1)  # for the other pool to be found
                return Router(server.url, server.pid)
        time.sleep(0.25)
    raise RuntimeError(f"{server.url} never answered:\n{server.log.read_text()[-4000:]}")
