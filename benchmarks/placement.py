"""Real goodput of two torch workers under each placement, beside the simulator's prediction.

python -m benchmarks.placement
"""

import itertools
import json
import tempfile
import urllib.request
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from benchmarks import report, servers
from benchmarks.goodput_curve import ATTAINMENT, STEP, Mix, find, send
from loadtest.planner.measured import Status, measured_profiles
from loadtest.records import Targets
from loadtest.simulator.trial import Deployment, simulate
from loadtest.summary import Summary
from loadtest.workload.settings import WorkloadSettings
from loadtest.workload.workload import Workload

Placement = Literal["adaptive", "split", "colocated"]

PLACEMENTS: tuple[Placement, ...] = ("adaptive", "split", "colocated")
TARGETS = Targets(1.5, 0.1)
PREFILL_HEAVY = {"input_tokens": "lognormal:96", "output_tokens": "lognormal:6"}
DECODE_HEAVY = {"input_tokens": "lognormal:16", "output_tokens": "lognormal:40"}
REQUESTS = 200 * servers.SPEED**2  # so that a run lasts about half a minute
LEARNING_REQUESTS = REQUESTS // 6  # of each load, before it is measured
WARM_UP = {"input_tokens": "8-192", "output_tokens": "4-48"}


def serve(placement: Placement) -> servers.Running:
    targets = ("--ttft", f"{TARGETS.ttft}s", "--tpot", f"{TARGETS.tpot}s")
    return servers.segue("--placement", placement, *targets)


def shifting(path: Path) -> Mix:
    """A trace of the prefill-heavy lengths, and then the decode-heavy ones."""
    halves = (
        Workload(WorkloadSettings(**mix)).items(1.0, REQUESTS // 2)
        for mix in (PREFILL_HEAVY, DECODE_HEAVY)
    )
    rows = (
        {"input_length": item.prompt_tokens, "output_length": item.output_tokens}
        for item in itertools.chain(*halves)
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    return {"trace": path, "arrivals": "poisson"}


def predict(url: str, placement: Placement, mix: Mix) -> float:
    """From the costs that the workers have fitted by now, as `segue plan --url` reads them."""
    with urllib.request.urlopen(f"{url}/status", timeout=30) as response:
        profile = measured_profiles(msgspec.json.decode(response.read(), type=Status))["decode"]
    deployment = Deployment(1, 1, profile, placement=placement, either_pool=True)
    workload = Workload(WorkloadSettings(**mix))

    def trial(rate: float) -> Summary:
        return simulate(deployment, list(workload.items(rate, REQUESTS)), TARGETS)

    return find(trial, 0.01 / profile.costs.token).rate


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        mixes = {
            "prefill-heavy": PREFILL_HEAVY,
            "decode-heavy": DECODE_HEAVY,
            "shifting": shifting(Path(folder, "shifting.jsonl")),
        }
        for placement in PLACEMENTS:
            with serve(placement) as server:
                send(server.url, WARM_UP, TARGETS, rate=4.0, requests=8)
                for name, mix in mixes.items():
                    guess = predict(server.url, placement, mix)
                    send(server.url, mix, TARGETS, guess / STEP, LEARNING_REQUESTS)
                    first = predict(server.url, placement, mix) / STEP**0.6
                    real = find(partial(send, server.url, mix, TARGETS, requests=REQUESTS), first)
                    predicted = predict(server.url, placement, mix)
                    error, gap = f"{predicted / real.rate - 1:+.0%}", f"{real.point.gap * 1000:.0f}"
                    rows.append([name, placement, real, gap, f"{predicted:.2f}", error])
                    print(*rows[-1], flush=True)
    rows.sort(key=lambda row: list(mixes).index(row[0]))
    header = ["load", "placement", "real, requests/s", "gap p99, ms", "simulated", "error"]
    method = (
        f"{servers.MODEL} in {servers.DTYPE} on {report.machine()}, one for each worker, at "
        f"{ATTAINMENT:.0%} attainment of {TARGETS.ttft:g} s and {TARGETS.tpot:g} s, "
        f"over {REQUESTS} requests a run."
    )
    report.publish("scheduling.md", "real", f"{report.table(header, rows)}\n\n{method}")


if __name__ == "__main__":
    main()
