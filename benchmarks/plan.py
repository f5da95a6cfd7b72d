"""Sets `segue plan` beside published figures, and tries its plans in longer simulations.

python -m benchmarks.plan [deepseek] [check]
"""

import sys
import time
from typing import Any

from benchmarks import report
from loadtest.planner.demand import Demand
from loadtest.planner.layouts import estimated_layouts
from loadtest.planner.plan import Plan, make_plan
from loadtest.planner.report import fleet_name
from loadtest.planner.settings import PlanSettings
from loadtest.planner.shape import load_shape
from loadtest.planner.trials import deployment_of
from loadtest.report.tables import number, percent
from loadtest.simulator.trial import simulate
from loadtest.workload.workload import Workload

DEEPSEEK = {"model": "nvidia/DeepSeek-R1-0528-NVFP4-v2", "gpu": "GB200", "preset": "8k-1k"}
# The rates are chosen to need about one rack.
PUBLISHED = {
    "over 6,000 total tokens/s per GPU": {"ttft": 5.0, "tpot": 0.05, "rate": 90},
    "10 ms between tokens": {"ttft": 5.0, "tpot": 0.01, "rate": 45},
}
CHECKED = [
    ("meta-llama/Llama-3.1-8B-Instruct", "H100", "llama3.1-8b-interactive", 200),
    ("nvidia/Llama-3.1-405B-Instruct-FP8", "H200", "llama3.1-405b-interactive", 4),
    ("mistralai/Mixtral-8x7B-Instruct-v0.1", "H100", "mixtral-8x7b-server", 150),
]
WARM_UP, REQUESTS = 2000, 8000


def timed_plan(**given: Any) -> tuple[Plan, str]:
    start, settings = time.monotonic(), PlanSettings(**given)
    shape = load_shape(given["model"])
    demand = Demand(settings, shape.max_position_embeddings)
    plan = make_plan(estimated_layouts(shape, settings), demand)
    return plan, f"{time.monotonic() - start:.0f}"


def deepseek() -> str:
    rows = []
    for published, targets in PUBLISHED.items():
        plan, seconds = timed_plan(**DEEPSEEK, **targets)
        demand = plan.demand
        flags = f"`--ttft {demand.ttft:g}s --tpot {demand.tpot * 1000:g}ms --rate {demand.rate:g}`"
        for best in plan.disaggregated[:1] + plan.colocated[:1]:
            tokens = best.goodput * (demand.prompt + demand.answer) / best.fleet.devices
            figures = map(number, (best.fleet.devices, tokens, best.summary.tpot.p99 * 1000))
            rows.append([published, flags, fleet_name(best), *figures, seconds])
            published = flags = seconds = ""
        if not plan.colocated:
            rows.append(["", "", "colocated: missed the targets at every size tried", *[""] * 4])
    header = ["published", "plan for", "simulated fleet", "GPUs", "total tokens/s per GPU"]
    return report.table([*header, "TPOT p99 ms", "seconds to plan"], rows)


def check() -> str:
    rows = []
    for model, gpu, preset, rate in CHECKED:
        plan, seconds = timed_plan(model=model, gpu=gpu, preset=preset, rate=rate)
        chosen, settings = plan.chosen, plan.demand.settings
        workload = Workload(settings.model_copy(update={"seed": 1}))
        items = list(workload.items(chosen.goodput, WARM_UP + REQUESTS))
        whole = deployment_of(chosen.fleet, settings.max_sequences)
        met = simulate(whole, items, settings.targets, warm_up=WARM_UP).attainment
        rows.append(
            [
                f"{preset}, {gpu}, {rate}",
                fleet_name(chosen),
                *(
                    f"{number(kind[0].goodput)} on {kind[0].fleet.devices}" if kind else "none"
                    for kind in (plan.disaggregated, plan.colocated)
                ),
                percent(met),
                seconds,
            ]
        )
    header = ["preset, GPU, rate", "plan", "disaggregated: goodput on GPUs", "colocated"]
    return report.table([*header, "met in the longer run", "seconds to plan"], rows)


if __name__ == "__main__":
    tables = {"deepseek": deepseek, "check": check}
    for name in sys.argv[1:] or tables:
        caption = f"Simulated. Planned on {report.machine()}."
        report.publish("planning.md", name, f"{tables[name]()}\n\n{caption}")
