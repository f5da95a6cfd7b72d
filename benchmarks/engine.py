"""The torch engine beside vLLM, on the same two cores, model and dtype.

python -m benchmarks.engine [dense | moe] [--only SERVER ...]

Each server's figures are kept in build/, so `--only` measures some again and keeps the rest.
"""

import argparse
import json
import os
import random
import statistics
import time
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from benchmarks import peers, report, servers
from benchmarks.engine_limits import machine_limits
from benchmarks.servers import CORES, DTYPE
from loadtest.settings import BenchSettings
from loadtest.summary import Summary
from protocol.model_files import locate
from protocol.settings import ModelSettings

FORMAT = 1
CLIENTS, PROMPT, ANSWER = 16, 512, 64

Figures = dict[str, float]


class Model(NamedTuple):
    name: str
    requests: int


class System(NamedTuple):
    words: str
    start: Callable[..., servers.Running]


MODELS = {
    "dense": Model(servers.MODEL, 32 * servers.SPEED),
    "moe": Model("ibm-granite/granite-3.1-1b-a400m-instruct", 16 * servers.SPEED),
}
SYSTEMS = {
    "default": System("Segue, default: a one-core worker in each pool", servers.segue),
    "split": System("Segue, `--placement split`", partial(servers.segue, "--placement", "split")),
    "single": System("Segue, one worker on both cores", partial(servers.segue, "--prefill", "0")),
    "vllm": System("vLLM on both cores", servers.vllm),
    "vllm-pair": System("two one-core vLLMs", partial(servers.vllm_pair, split=False)),
}
TIMED_STARTS = ("default", "vllm")


def measure(name: str, model: Model) -> Figures:
    if name in TIMED_STARTS:
        with SYSTEMS[name].start(model=model.name):
            pass  # installing, downloading and compiling are no part of a start
    started = time.monotonic()
    with SYSTEMS[name].start(model=model.name) as server:
        _ask(server, 8)
        figures = {"start": time.monotonic() - started}
        _load(server, clients=2, answer=2, requests=2)  # each worker's first long prompt
        alone = _load(server, clients=1, answer=ANSWER, requests=2 * servers.SPEED)
        crowd = _load(server, clients=CLIENTS, answer=ANSWER, requests=model.requests)
        if name == "split":
            figures["first gap"] = statistics.median(_first_gap(server) for _ in range(5))
            figures["idle"] = _idle_share(server)
    return figures | {
        "ttft": alone.ttft.mean,
        "tpot": alone.tpot.mean,
        "tokens": crowd.output_tokens_per_second,
    }


def _ask(server: peers.Server, length: int) -> str:
    """Asks for two tokens after a fresh prompt, and returns the Server-Timing header."""
    prompt = random.choices(range(100, 30_000), k=length)
    body = json.dumps({"prompt": prompt, "max_tokens": 2, "ignore_eos": True})
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/v1/completions", body.encode(), headers)
    with urllib.request.urlopen(request, timeout=300) as response:
        return str(response.headers["Server-Timing"])


def _first_gap(server: peers.Server) -> float:
    """Seconds from the first token to the second, at Segue's router."""
    _, _, rest = _ask(server, PROMPT).partition("decode;dur=")
    return float(rest.partition(",")[0]) / 1e3


def _load(server: peers.Server, clients: int, answer: int, requests: int) -> Summary:
    settings = BenchSettings(
        url=server.url,
        api="token-ids",
        concurrency=clients,
        input_tokens=str(PROMPT),
        output_tokens=str(answer),
        requests=requests,
        extra_body={"temperature": 0},
    )
    summary = servers.load(settings)
    if summary.output_tokens != requests * answer or summary.cached_tokens:
        raise RuntimeError(f"answers were short or met a warm cache: {summary}")
    return summary


def _idle_share(server: peers.Server, seconds: float = 10) -> float:
    """Of one core, for all the deployment's processes."""
    root = psutil.Process(server.pid)
    processes = [root, *root.children(recursive=True)]
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    time.sleep(seconds)
    return (sum(sum(each.cpu_times()[:2]) for each in processes) - before) / seconds


def publish(kind: str, results: dict[str, Figures]) -> None:
    model = MODELS[kind]
    folder = locate(ModelSettings(model=model.name), weights=True)
    limits = machine_limits(folder, getattr(torch, DTYPE), len(CORES), PROMPT, ANSWER)
    rows = [
        (
            system.words,
            f"{own['tokens']:.1f} ({own['tokens'] / limits.tokens_per_second:.0%})",
            f"{own['tpot'] * 1e3:.1f} ({limits.tpot / own['tpot']:.0%})",
            f"{own['ttft']:.2f}",
            f"{own['start']:.1f}" if name in TIMED_STARTS else "",
        )
        for name, system in SYSTEMS.items()
        if (own := results.get(name))
    ]
    best = (f"{limits.tokens_per_second:.1f}", f"{limits.tpot * 1e3:.1f}")
    rows.append(("the machine's limit", *best, "", ""))
    header = (
        "server",
        f"output tokens/s, {CLIENTS} clients",
        "one user's TPOT, ms",
        "one user's TTFT, s",
        "start to first answer, s",
    )
    setting = (
        f"{model.name} in {DTYPE}, {model.requests} requests, on {report.machine()}, which "
        f"multiply at {limits.gigaflops:.0f} GFLOP/s and read {limits.gigabytes:.0f} GB/s."
    )
    parts = [setting, report.table(header, rows), " ".join(_findings(results))]
    report.publish("performance.md", kind, "\n\n".join(parts))


def _findings(results: dict[str, Figures]) -> Iterator[str]:
    if {"default", "vllm"} <= results.keys():
        own, vllm = results["default"], results["vllm"]
        best = max(each["tokens"] for name, each in results.items() if name.startswith("vllm"))
        yield (
            f"By default Segue has {own['tokens'] / best:.2f} times the best peer's tokens/s, and "
            f"starts in {own['start'] / vllm['start']:.0%} of vLLM's time."
        )
    if {"single", "vllm"} <= results.keys():
        ratio = results["vllm"]["tpot"] / results["single"]["tpot"]
        yield f"On both cores it is {ratio:.2f} times as fast as vLLM for one user."
    if split := results.get("split"):
        yield (
            f"Through the split, the second token follows the first after "
            f"{split['first gap'] * 1e3:.1f} ms, of which a step is {split['tpot'] * 1e3:.1f}. "
            f"Idle, that deployment uses {split['idle']:.1%} of a core."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="The torch engine beside vLLM.")
    parser.add_argument("model", choices=MODELS, nargs="?")
    parser.add_argument("--only", choices=SYSTEMS, nargs="*")
    given = parser.parse_args()
    os.sched_setaffinity(0, CORES)  # the client shares the servers' cores
    for kind in [given.model] if given.model else MODELS:
        path = Path(peers.PROJECT, "build", f"{kind}.json")
        path.parent.mkdir(exist_ok=True)
        saved = json.loads(path.read_text()) if path.exists() and given.only is not None else {}
        results: dict[str, Figures] = saved["servers"] if saved.get("format") == FORMAT else {}
        for name in SYSTEMS if given.only is None else given.only:
            results[name] = measure(name, MODELS[kind])
            print(name, results[name], flush=True)
            path.write_text(json.dumps({"format": FORMAT, "servers": results}))
        publish(kind, results)


if __name__ == "__main__":
    main()
