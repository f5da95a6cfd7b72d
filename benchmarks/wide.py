"""Features on real weights, and commands, each at its usual size and at ten times that."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import uvloop

from benchmarks import report, servers
from benchmarks.router_features import schema
from benchmarks.router_load import CHAT, MODEL_NAME, Request, Texts, connect, request
from benchmarks.router_systems import model_folder

REPEATS = 3
SIZES = (1, 10)
ANSWER = 16  # tokens
TRACE_ROWS = 20_000
PLAN = "plan meta-llama/Llama-3.1-8B-Instruct --gpu H100 --preset llama3.1-8b-interactive"


def features(texts: Texts) -> dict[str, Callable[[int], Request]]:
    """Each makes a fresh request of so many times its size."""

    def chat(times: int, **fields: Any) -> Request:
        return request(CHAT, texts(8), ANSWER * times, **fields)

    def tool(times: int) -> Request:
        function = {"name": "f", "parameters": schema(texts, 4 * times)}
        tools = [{"type": "function", "function": function}]
        return chat(1, tools=tools, tool_choice="required")

    return {
        f"{ANSWER} greedy tokens": lambda k: chat(k, temperature=0),
        "sampled with `top_p`": lambda k: chat(k, top_p=0.9),
        "with 5 `top_logprobs`": lambda k: chat(k, logprobs=True, top_logprobs=5),
        "with three penalties": lambda k: chat(
            k, frequency_penalty=1, presence_penalty=1, repetition_penalty=1.1
        ),
        "with 25 stop strings": lambda k: chat(k, stop=[texts(2) for _ in range(25 * k)]),
        "in a new schema of 20 fields": lambda k: chat(
            k,
            response_format={
                "type": "json_schema",
                "json_schema": {"schema": schema(texts, 20 * k)},
            },
        ),
        "from `/v1/responses`": lambda k: request(
            "/v1/responses", texts(8), 0, max_output_tokens=ANSWER * k
        ),
        "a required tool with 4 parameters": tool,
        "`n` of 2, after 256 tokens": lambda k: request(CHAT, texts(256), ANSWER, n=2 * k),
    }


async def time_features(url: str, texts: Texts) -> list[list[str]]:
    rows = []
    async with connect(url) as client:

        async def seconds(each: Request) -> float:
            start = time.perf_counter()
            await client.send(each)
            return time.perf_counter() - start

        for name, make in features(texts).items():
            times = [[await seconds(make(size)) for _ in range(REPEATS)] for size in SIZES]
            rows.append([name, *(f"{statistics.median(each):.2f}" for each in times)])
    return rows


def commands(url: str, folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each one's arguments, for each size."""

    def replay(name: str, head: str, row: Callable[[int], str]) -> list[str]:
        paths = {size: folder / f"{size}{name}" for size in SIZES}
        for size, path in paths.items():
            path.write_text(head + "\n".join(map(row, range(size * TRACE_ROWS))))
        return [f"bench {url} --concurrency 1 --requests 1 --trace {p}" for p in paths.values()]

    def mooncake(at: int) -> str:
        return json.dumps(
            {"timestamp": at, "input_length": 64, "output_length": 2, "hash_ids": [at]}
        )

    def azure(at: int) -> str:
        return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime(1.7e9 + at))}.5,64,2"

    header = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    yield "`segue --help`", ["--help"]
    yield "`segue serve --help`", ["serve --help"]
    yield f"`segue bench`, to check {TRACE_ROWS:,} Azure rows", replay(".csv", header, azure)
    yield "the same with Mooncake rows", replay(".jsonl", "", mooncake)
    yield "`segue plan`, 8B at 100 requests/s", [f"{PLAN} --rate {100 * size}" for size in SIZES]


def time_command(arguments: str) -> str:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "segue", *arguments.split()], check=True, capture_output=True
    )
    return f"{time.perf_counter() - start:.2f}"


def main() -> None:
    with (
        model_folder() as model,
        tempfile.TemporaryDirectory() as folder,
        servers.segue("--served-model-name", MODEL_NAME) as server,
    ):
        rows = uvloop.run(time_features(server.url, Texts(model)))
        for name, sizes in commands(server.url, Path(folder)):
            rows.append([name, *map(time_command, sizes), ""][: 1 + len(SIZES)])
    table = report.table(["seconds", "usual size", "ten times"], rows)
    report.publish("performance.md", "wide", f"{table}\n\nOn {report.machine()}.")


if __name__ == "__main__":
    main()
