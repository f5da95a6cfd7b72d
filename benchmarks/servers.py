"""Whole deployments on two cores, Segue's and its peers', for the same model and dtype."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from benchmarks import peers
from engines.torch.cpu.kernels.vectors import MULTIPLIES_PAIRS
from loadtest.bench import bench
from loadtest.settings import BenchSettings
from loadtest.summary import Summary
from segue.layout import free_ports

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORES = sorted(os.sched_getaffinity(0))[:2]
DTYPE = "bfloat16" if MULTIPLIES_PAIRS else "float32"
SPEED = 2 if MULTIPLIES_PAIRS else 1  # scales the sizes that suit float32's arithmetic
SHARED_ARGUMENTS = ("--dtype", DTYPE, "--max-model-len", "4096")
QUIET = "--disable-uvicorn-access-log"

Running = AbstractContextManager[peers.Server]


def load(settings: BenchSettings) -> Summary:
    """One run of `segue bench`, which must be whole and without failures."""
    results = bench(settings)
    if results.interrupted:
        raise KeyboardInterrupt
    if errors := (summary := results.runs[-1].summary).errors:
        raise RuntimeError(f"{settings.url} failed requests: {errors}")
    return summary


@contextmanager
def segue(*arguments: str, model: str = MODEL) -> Iterator[peers.Server]:
    """`segue serve` on the torch engine."""
    (port,) = free_ports(1)
    command = ["taskset", "-c", ",".join(map(str, CORES)), sys.executable, "-m", "segue", "serve"]
    command += [model, "--engine", "torch", "--device", "cpu", "--port", str(port)]
    with peers.run([*command, *SHARED_ARGUMENTS, *arguments], port, {}, wait=False) as server:
        peers.wait_for(server, "/ready")
        yield server


@contextmanager
def vllm(*arguments: str, model: str = MODEL) -> Iterator[peers.Server]:
    """One vLLM on both cores."""
    with peers.vllm(model, CORES, *SHARED_ARGUMENTS, QUIET, *arguments) as server:
        yield server


@contextmanager
def vllm_workers(
    *arguments: str, split: bool, model: str = MODEL
) -> Iterator[tuple[list[peers.Server], list[str]]]:
    """A vLLM on each core, and the arguments that put vllm-router in front of them."""
    roles: list[peers.Role | None] = ["kv_producer", "kv_consumer"] if split else [None, None]
    arguments = (*SHARED_ARGUMENTS, QUIET, *arguments)
    with ExitStack() as stack:
        servers = [
            stack.enter_context(peers.vllm(model, [core], *arguments, role=role, wait=False))
            for core, role in zip(CORES, roles, strict=True)
        ]
        for core, server in zip(CORES, servers, strict=True):
            peers.wait_for(server)
            peers.pin(server.pid, [core])
        first, second = (server.url for server in servers)
        pools = ["--vllm-pd-disaggregation", "--prefill", first, "--decode", second]
        yield servers, pools if split else ["--worker-urls", first, second]


@contextmanager
def vllm_pair(*arguments: str, split: bool, model: str = MODEL) -> Iterator[peers.Server]:
    with (
        vllm_workers(*arguments, split=split, model=model) as (_, routing),
        peers.vllm_router(*routing, cores=CORES) as router,
    ):
        yield router
