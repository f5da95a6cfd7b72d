"""A plan as JSON, and in words, tables and a plot."""

from collections.abc import Iterator
from typing import Any

import msgspec

from loadtest.planner.hardware import GPUS
from loadtest.planner.layouts import Layout
from loadtest.planner.plan import Plan
from loadtest.planner.shape import BUILT_IN, load_shape
from loadtest.planner.trials import Outcome
from loadtest.report.page import Table
from loadtest.report.plots import Plot, Series
from loadtest.report.tables import number, percent
from timing.profile import Profile, built_in_profiles, load_profile

VERSION = 1
TIGHT_TTFT = 0.8  # the share of the target that a long prompt takes alone

# The table's figures: a heading, the key in JSON, and a scale.
_COLUMNS = (
    ("devices", "devices", 1),
    ("goodput req/s", "goodput", 1),
    ("total tokens/s /device", "total_tokens_per_device_second", 1),
    ("TTFT p99 ms", "ttft_p99", 1000),
    ("TPOT p99 ms", "tpot_p99", 1000),
    ("gap p99 ms", "gap_p99", 1000),
)


def document(plan: Plan) -> dict[str, Any]:
    demand = plan.demand
    return {
        "version": VERSION,
        **demand.settings.model_dump(include={"model", "gpu", "gpu_price", "attainment"}),
        "workload": demand.workload.words,
        "rate": demand.rate,
        "targets": demand.settings.targets._asdict(),
        "disaggregation_pays": plan.pays,
        "chosen": _figures(plan.chosen, plan),
        "disaggregated": [_figures(each, plan) for each in plan.disaggregated],
        "colocated": [_figures(each, plan) for each in plan.colocated],
        "pareto": plan.curves,
        "notes": list(_notes(plan)),
    }


def describe(plan: Plan) -> Iterator[str | Table]:
    demand, settings = plan.demand, plan.demand.settings
    yield (
        f"{settings.model or 'The profiled model'} on {settings.gpu or 'the profiled devices'}: "
        f"{number(demand.rate)} requests/s of {demand.workload.words}, "
        f"{percent(settings.attainment)} within TTFT {number(demand.ttft * 1000)} ms "
        f"and TPOT {number(demand.tpot * 1000)} ms."
    )
    rows = [
        [fleet_name(each), *(number(figures[key] * scale) for _, key, scale in _COLUMNS)]
        for each in (*plan.disaggregated, *plan.colocated)
        if (figures := _figures(each, plan))
    ]
    yield Table("Simulated, each at its goodput", ["fleet", *(c[0] for c in _COLUMNS)], rows)
    yield ""
    yield from _notes(plan)
    yield ""
    yield from _verdict(plan)


def pareto(plan: Plan) -> Plot:
    series = [Series(f"{name}, cost model's bound", curve) for name, curve in plan.curves.items()]
    for name, outcomes in zip(plan.curves, (plan.disaggregated, plan.colocated), strict=True):
        points = [
            (1 / plan.demand.tpot, each.goodput * plan.demand.answer / each.fleet.devices)
            for each in outcomes[:1]
        ]
        series.append(Series(f"{name}, simulated goodput", points, joined=False))
    title = "Throughput against speed for one user"
    return Plot(title, "output tokens/s per user, at least", "output tokens/s per device", series)


def catalogue() -> Iterator[Table]:
    shapes = {name: load_shape(name) for name in BUILT_IN}
    models = [[n, number(s.parameters / 1e9), str(s.precision)] for n, s in shapes.items()]
    yield Table("Models", ["name", "billion parameters", "precision"], models)
    gpus = [
        [name, number(gpu.memory / 1e9), number(gpu.bandwidth / 1e12), ", ".join(gpu.operations)]
        for name, gpu in GPUS.items()
    ]
    yield Table("GPUs", ["name", "GB", "TB/s", "precisions"], gpus)
    profiles = {name: load_profile(name) for name in built_in_profiles()}
    rows = [[name, _source(each), each.description] for name, each in profiles.items()]
    yield Table("Profiles", ["name", "source", "worker"], rows)


def _figures(outcome: Outcome, plan: Plan) -> dict[str, Any]:
    fleet, summary, demand = outcome.fleet, outcome.summary, plan.demand
    tokens, price = demand.prompt + demand.answer, demand.settings.gpu_price
    million_requests = price and 1e6 * fleet.devices * price / 3600 / demand.rate
    return {
        "devices": fleet.devices,
        "prefill": _pool(fleet.prefill.layout, fleet.prefills) if fleet.prefills else None,
        "decode": _pool(fleet.decode.layout, fleet.decodes),
        "goodput": outcome.goodput,
        "total_tokens_per_device_second": outcome.goodput * tokens / fleet.devices,
        "cost_per_million_tokens": million_requests and million_requests / tokens,
        "cost_per_million_output_tokens": million_requests and million_requests / demand.answer,
        "ttft_p99": summary.ttft.p99,
        "tpot_p99": summary.tpot.p99,
        "gap_p99": summary.gap.p99,
        "scaled": not outcome.whole,
    }


def _pool(layout: Layout, workers: int) -> dict[str, Any]:
    return {"workers": workers, "layout": str(layout), **msgspec.to_builtins(layout._asdict())}


def fleet_name(outcome: Outcome) -> str:
    fleet, layout = outcome.fleet, outcome.fleet.decode.layout
    name = f"{fleet.decodes:,} colocated {layout}"
    if fleet.prefills:
        name = (
            f"{fleet.prefills:,} prefill {fleet.prefill.layout} + {fleet.decodes:,} decode {layout}"
        )
    return f"{name}, {layout.precision}" if layout.precision else name


def _source(profile: Profile) -> str:
    error = "" if profile.error is None else f", mean step error {profile.error:.1%}"
    return profile.source + error


def _notes(plan: Plan) -> Iterator[str]:
    fleet = plan.chosen.fleet
    profiles = dict.fromkeys((fleet.prefill.layout.profile, fleet.decode.layout.profile))
    for profile in profiles:
        yield f"Speed of {Layout(profile)}: {_source(profile)}. {profile.description}."
    if kv := fleet.decode.layout.kv_precision:
        yield f"KV is in {kv}. Moving it is estimated, over RDMA or a rack's NVLink."
    if any(each.lockstep and each.source == "estimated" for each in profiles):
        yield "Estimates for expert parallelism are a ceiling: real engines may reach under half."
    if not plan.chosen.whole:
        yield "Goodput is scaled from a simulation of fewer or more of the same workers."
    if (idle := plan.demand.idle_ttft(fleet.prefill.layout)) > TIGHT_TTFT * plan.demand.ttft:
        yield (
            f"A prompt of {plan.demand.hard_prompt[1]:,} tokens must be on time, and takes "
            f"{number(idle * 1000)} ms on an idle worker. So a few requests decide both fleets' "
            "sizes, which are uncertain, and a longer --ttft may need far fewer devices."
        )
    if plan.demand.workload.trace:
        yield "Only the start of the trace was simulated; --requests takes in more."


def _verdict(plan: Plan) -> Iterator[str]:
    chosen, figures = plan.chosen, _figures(plan.chosen, plan)
    others = plan.colocated if plan.pays else plan.disaggregated
    other = "colocated serving" if plan.pays else "the best disaggregated fleet"
    comparison = f"{other} missed the targets at every size tried"
    if others:
        comparison = (
            f"{other} needs {others[0].fleet.devices:,} devices, "
            f"and has a goodput of {number(others[0].goodput)}"
        )
    yield (
        f"Plan: {fleet_name(chosen)}. Devices: {chosen.fleet.devices:,}. "
        f"Goodput: {number(chosen.goodput)} requests/s."
    )
    yield f"Disaggregation {'pays' if plan.pays else 'does not pay'} here: {comparison}."
    if price := plan.demand.settings.gpu_price:
        yield (
            f"At {price:g} a GPU-hour and {number(plan.demand.rate)} requests/s, a million tokens "
            f"cost {figures['cost_per_million_tokens']:.3g}, or "
            f"{figures['cost_per_million_output_tokens']:.3g} counting only output."
        )
