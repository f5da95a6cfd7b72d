import pytest

from protocol.identity import WorkerInfo
from router.scheduling.pools import CALM_SECONDS
from tests.support.scheduling import BUSY, Bench

NAMES = [f"{pool}{number}" for pool in "dp" for number in range(3)]
PREFILLING = {"prefill_tokens": 4000, **BUSY}


def fleet(order=NAMES, either_pool=True, **settings):
    bench = Bench(**settings)
    for name in order:
        bench.join(name, either_pool=either_pool)
    return bench


def decoders(bench, seconds, decodes=0, busy=()):
    """The workers that decode after that long with `decodes` on each of d0, d1 and d2."""
    for _ in range(round(seconds * 2)):
        bench.now += 0.5
        for name in NAMES:
            load = PREFILLING if name in busy else {}
            if decodes and name.startswith("d"):
                bench.decoding(name, decodes, 1000, step_seconds=0.027, **load)
            else:
                bench.report(name, **load)
    pool_of = bench.scheduler.pool_of
    return [name for name in NAMES if pool_of(WorkerInfo(name, "decode", None)) == "decode"]


def test_with_no_pressure_nobody_changes_pool():
    assert decoders(fleet(), 20, decodes=10, busy=["p0", "p1", "p2"]) == ["d0", "d1", "d2"]


@pytest.mark.parametrize("order", [NAMES, NAMES[::-1]])
def test_under_pressure_every_router_gathers_the_decodes_on_the_same_workers(order):
    bench = fleet(order)
    assert decoders(bench, 10, decodes=10, busy=NAMES) == ["d0"]
    bench.report("d0")
    bench.report("d2")
    assert bench.route() == "d2 d0"


def test_a_decode_worker_stays_while_its_pool_needs_it():
    assert decoders(fleet(), 10, decodes=100, busy=NAMES) == ["d0", "d1"]


def test_a_full_decode_pool_takes_the_prefill_workers_and_then_prefills_too():
    bench = fleet()
    assert decoders(bench, 10, decodes=390) == NAMES
    assert bench.route() == "p0"


@pytest.mark.parametrize("load", [{"busy": NAMES}, {"decodes": 390}])
def test_workers_go_back_when_it_is_calm(load):
    bench = fleet()
    assert decoders(bench, 10, **load) != NAMES[:3]
    assert decoders(bench, CALM_SECONDS + 2) == NAMES[:3]


@pytest.mark.parametrize("fixed", [{"either_pool": False}, {"placement": "split"}])
def test_pools_stay_where_the_engine_or_the_operator_fixes_them(fixed):
    assert decoders(fleet(**fixed), 10, busy=NAMES) == NAMES[:3]


def test_another_worker_decodes_when_the_only_one_leaves():
    bench = fleet()
    decoders(bench, 10, decodes=10, busy=NAMES)
    bench.scheduler.worker_left("d0")
    bench.now += 0.5
    bench.report("p0")
    assert bench.route() == "p0 d1"


def test_two_workers_both_decode_for_a_minute_after_prompts_overlap():
    bench = fleet(["d0", "p0"])
    assert bench.route() == "p0 d0"
    waiting = bench.submit()
    bench.now += 0.5
    for name in ("d0", "p0"):
        bench.report(name, **PREFILLING)
    bench.scheduler.withdraw(waiting, 0, bench.now)
    for seconds, route in ((CALM_SECONDS - 1, "p0"), (2, "p0 d0")):
        bench.now += seconds
        bench.decoding("d0", 100, 1000, step_seconds=0.027)
        bench.report("p0")
        assert bench.route() == route


def test_two_idle_workers_stay_split_when_a_report_comes_before_new_prompts_are_placed():
    bench = fleet(["d0", "p0"])
    bench.submit(100)
    bench.submit(100)
    bench.now += 0.5
    bench.report("d0")
    assert [each.prefill.worker for each in bench.place()] == ["p0", "p0"]
