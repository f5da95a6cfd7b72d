"""`segue plan`, from its flags to the files that it writes."""

import json

import pytest
import yaml
from click.testing import CliRunner
from msgspec.structs import replace

from loadtest.records import Targets
from loadtest.simulator.trial import Deployment, simulate
from loadtest.workload.settings import WorkloadSettings
from loadtest.workload.workload import Workload
from segue.commands.plan import command
from segue.layout import check_pool
from segue.options import validate
from segue.settings import ServeSettings, read_config
from tests.support.deployment import serve
from tests.support.models import write_tokenizer
from timing.profile import load_profile

SMALL = "meta-llama/Llama-3.1-8B-Instruct"
QUICK = "--requests 100 --max-sequences 16 --input-tokens 1000 --output-tokens 20"
EASY = f"{QUICK} --ttft 1s --tpot 50ms"


def run(arguments, **options):
    return CliRunner().invoke(command, arguments, catch_exceptions=False, **options)


def plan(arguments, **options):
    result = run(f"{arguments} --json -", **options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout), result.stderr


def served(path):
    settings = validate(ServeSettings, read_config(path))
    for pool in ("prefill", "decode"):
        check_pool(settings, pool)
    return settings


def test_a_small_load_gets_one_colocated_worker_its_cost_and_its_files(tmp_path):
    files = f"--save-config {tmp_path}/serve.yaml --html {tmp_path}/plan.html"
    found, words = plan(
        f"{SMALL} --gpu h200 --precision fp8 {EASY} --rate 5 --gpu-price 3.6 {files}",
        env={"SEGUE_MODEL": "another", "SEGUE_CONFIG": str(tmp_path / "server.yaml")},
    )
    assert (found["version"], found["model"], found["disaggregation_pays"]) == (1, SMALL, False)
    assert "Disaggregation does not pay" in words
    assert "estimated" in words
    assert found["chosen"]["devices"] == 1
    assert found["chosen"]["cost_per_million_output_tokens"] == pytest.approx(10)
    settings = served(tmp_path / "serve.yaml")
    assert (settings.prefill, settings.decode, settings.placement) == (0, 1, "colocated")
    assert (settings.quantization, settings.ttft, settings.tpot) == ("fp8", 1, 0.05)
    assert "<polyline" in (tmp_path / "plan.html").read_text()
    assert not (tmp_path / "server.yaml").exists()


def test_a_fleet_scaled_from_a_slice_serves_its_rate_when_simulated_whole():
    chosen = plan(f"--profile 8b-h100 {EASY} --rate 600")[0]["chosen"]
    assert chosen["scaled"]
    prefill = chosen["prefill"]["workers"] if chosen["prefill"] else 0
    whole = Deployment(
        prefill,
        chosen["decode"]["workers"],
        load_profile("8b-h100"),
        placement="adaptive" if prefill else "colocated",
        max_sequences=16,
    )
    workload = Workload(WorkloadSettings(input_tokens="1000", output_tokens="20", seed=1))
    assert simulate(whole, list(workload.items(600, 1500)), Targets(1.0, 0.05)).attainment >= 0.99
    assert chosen["devices"] < 1.3 * 600 * 1000 * whole.profile.costs.token


def test_workers_that_each_meet_one_target_are_paired(tmp_path):
    usual = load_profile("8b-h100")
    replace(usual, costs=replace(usual.costs, weights=0.06)).save(tmp_path / "compute.json")
    slow = replace(usual.costs, token=0.0012)
    replace(usual, devices=2, source="measured", error=0.042, costs=slow).save(tmp_path / "b.json")
    profiles = f"--profile {tmp_path}/compute.json,{tmp_path}/b.json"
    found, words = plan(f"model {profiles} {EASY} --rate 10 --save-config {tmp_path}/serve.yaml")
    assert found["disaggregation_pays"]
    assert found["colocated"] == []
    assert "TP2: measured, mean step error 4.2%" in words
    settings = served(tmp_path / "serve.yaml")
    assert [settings.for_pool(pool).tensor_parallel for pool in ("prefill", "decode")] == [1, 2]


def test_a_trace_gives_its_own_rate(tmp_path):
    rows = ({"timestamp": 250 * i, "input_length": 500, "output_length": 5} for i in range(200))
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = f"--trace {tmp_path}/trace.jsonl --ttft 1s --tpot 50ms --requests 100"
    found, _ = plan(f"--profile 8b-h100 {arguments}")
    assert found["rate"] == pytest.approx(4, rel=0.01)
    assert found["chosen"]["devices"] == 1


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("nvidia/Llama-3.1-405B-Instruct-FP8 --gpu H100 --precision bf16", "does not fit: 406"),
        ("nvidia/DeepSeek-R1-0528-NVFP4-v2 --gpu H200", "H200 cannot compute in nvfp4"),
        (f"{SMALL} --gpu H100 --tpot 1ms", "--tpot 1ms cannot be met"),
        (f"{SMALL} --gpu H100 --ttft 2ms", "for a prompt of 1,000 tokens"),
        (f"{SMALL} --gpu H100 --input-tokens 200000", "exceed the model's 131,072 tokens"),
        (
            f"{SMALL} --gpu B200 --precision nvfp4 --save-helm values.yaml",
            "checkpoint that is nvfp4",
        ),
        (f"{SMALL} --gpu A100", "not one of H100"),
        (f"{SMALL} --gpu H100 --html missing/plan.html", "cannot write"),
        (SMALL, "exactly one of"),
        ("--profile 8b-h100 --input-tokens 500000", "largest KV cache holds 420,000"),
        ("--profile absent.json", "is no file"),
        ("--profile 8b-h100 --save-config serve.yaml", "need a model"),
    ],
)
def test_what_cannot_be_planned_gets_its_reason(arguments, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run(f"{EASY} --rate 1 {arguments}")
    assert result.exit_code == 2
    assert reason in result.stderr


def test_the_catalogue_lists_models_gpus_and_profiles():
    listed = run("--catalogue").stdout
    assert all(name in listed for name in (SMALL, "GB300", "405b-8xh200"))


@pytest.mark.slow
def test_a_running_deployment_gives_a_profile_whose_plan_can_be_served(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    saved, config = tmp_path / "profile.json", tmp_path / "serve.yaml"
    timed = ("--engine", "timed", "--timed-profile", "70b-4xh100")
    with serve(tmp_path, *timed, "--api-key", "key") as deployment:
        assert "pass its --api-key" in run(f"--url {deployment.url} --save-profile {saved}").stderr
        assert run(f"--url {deployment.url} --api-key key --save-profile {saved}").exit_code == 0
    profile, true = load_profile(str(saved)), load_profile("70b-4xh100")
    assert (profile.devices, profile.kv_tokens) == (true.devices, true.kv_tokens)
    assert profile.cost_model == pytest.approx(true.cost_model, rel=0.2)

    plan(f"{tmp_path} --profile 8b-h100 {EASY} --rate 1 --save-config {config}")
    with serve(tmp_path, "--config", config, "--engine", "timed") as deployment:
        answer, _ = deployment.post("/v1/completions", prompt=[5, 6], max_tokens=3, ignore_eos=True)
    assert answer["usage"]["completion_tokens"] == 3


@pytest.mark.deploy
@pytest.mark.parametrize(
    "arguments",
    [
        f"{SMALL} --gpu H100 {EASY} --rate 1",
        f"deepseek-ai/DeepSeek-R1 --gpu H100 {EASY} --rate 5",
        f"nvidia/DeepSeek-R1-0528-NVFP4-v2 --gpu GB200 {EASY} --tpot 11ms --rate 100",
    ],
)
def test_helm_values_render_into_workers_that_fit_their_gpus(arguments, tmp_path):
    from tests.deploy import test_chart, tools

    path = tmp_path / "values.yaml"
    chosen = plan(f"{arguments} --save-helm {path}")[0]["chosen"]
    text = tools.run(tools.tool("helm"), "template", "segue", tools.CHART, "-f", path)
    objects, leaders, gpus = [each for each in yaml.safe_load_all(text) if each], [], 0
    for pool in ("prefill", "decode"):
        pods = test_chart.pods_of(objects, f"segue-{pool}")
        leader = test_chart.settings_of(pods[0]).for_pool(pool)
        test_chart.check_worker(pool, leader)
        limits = [pod["spec"]["containers"][0]["resources"]["limits"] for pod in pods]
        assert sum(each["nvidia.com/gpu"] for each in limits) == leader.gpus
        gpus += leader.gpus * yaml.safe_load(path.read_text())[pool]["replicas"]
        leaders.append((leader, leader))
    test_chart.check_pair(*leaders)
    assert gpus == chosen["devices"]


@pytest.mark.parametrize(("ttft", "warned"), [("34ms", True), ("1s", False)])
def test_a_target_that_an_idle_worker_barely_meets_is_called_uncertain(ttft, warned):
    found, _ = plan(f"--profile 8b-h100 {QUICK} --ttft {ttft} --tpot 1s --rate 1 --attainment 0.8")
    assert any("1,000 tokens must be on time" in note for note in found["notes"]) == warned
