"""What the engine refuses at its start, and how it sizes itself."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engines.settings import EngineSettings
from engines.torch import architecture
from engines.torch.cpu import host
from engines.torch.load import load_torch_engine
from kv_transfer.settings import TransferSettings
from protocol.errors import StartupError
from tests.support import models
from tests.support.engines import generate, running
from tests.support.reference import random_prompt


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(folder, **settings):
    with pytest.raises(StartupError) as failure:
        own = EngineSettings(model=str(folder), device="cpu", cores=[0], **settings)
        load_torch_engine(folder, own, TransferSettings())
    assert "\n" not in str(failure.value)
    return str(failure.value)


def test_every_family_that_is_served_has_a_test_model():
    assert set(architecture.FAMILIES) == set(models.FAMILIES)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "jamba", "mamba_d_state": 16}, "recurrent state"),
        ({"model_type": "mamba", "state_size": 16}, "recurrent state"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "linear_attention layers"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, "latent attention"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"model_type": "gemma2", "attn_logit_softcapping": 50.0}, "soft caps"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope RoPE"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder"),
        ({"model_type": "gpt2"}, "model_type is gpt2"),
        ({"hidden_size": "large"}, "not a valid configuration"),
        ({"hidden_act": "unheard of"}, "not a valid configuration"),
        ({"num_hidden_layers": 3}, "9 missing or of another shape"),
        ({"intermediate_size": 128}, "6 missing or of another shape"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_with_the_reason(folder, changes, reason):
    configure(folder, **changes)
    assert reason in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_that_was_cut_short_is_named(folder, name):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: len(content) // 2])
    assert name in refusal(folder)


def test_too_little_memory_is_found_before_any_weight_is_read(folder):
    configure(folder, hidden_size=2**17, intermediate_size=2**22)
    assert "too little memory on cpu" in refusal(folder)


def test_the_cache_must_fit_this_workers_share_and_hold_a_block(llama):
    assert "too little memory" in refusal(llama, kv_cache="900TiB")
    assert "too little memory" in refusal(llama, memory_share=1e-6)
    assert "at least one block" in refusal(llama, kv_cache=100)


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/pod/worker", "pod/memory.max"), ("4:memory:/hidden", "memory/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts(llama, tmp_path, monkeypatch, membership, file):
    (tmp_path / "pod/worker").mkdir(parents=True)
    (tmp_path / "memory").mkdir()
    (tmp_path / "pod/worker/memory.max").write_text("max\n")
    (tmp_path / file).write_text(f"{100 << 20}\n")
    (tmp_path / "cgroup").write_text(membership + "\n")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "cgroup")
    assert "too little memory" in refusal(llama)


@pytest.mark.parametrize(
    ("settings", "longest"),
    [({}, 2048), ({"max_model_len": 100}, 100), ({"kv_cache": 64 * 512}, 64)],
)
async def test_the_longest_request_is_the_least_of_model_setting_and_cache(
    llama, settings, longest
):
    async with running(llama, **settings) as engine:
        assert engine.info.max_length == longest
        assert len((await generate(engine, random_prompt(longest - 3), 3)).tokens) == 3


async def test_the_files_may_change_once_the_engine_runs(folder):
    async with running(folder) as engine:
        before = await generate(engine, [30, 40], 5)
        with (folder / "model.safetensors").open("r+b") as file:
            file.write(bytes((folder / "model.safetensors").stat().st_size))
        assert (await generate(engine, [30, 40], 5)).tokens == before.tokens


def test_weights_are_narrow_only_if_every_tensor_is_whatever_the_configuration_says(folder):
    configure(folder, dtype="bfloat16")
    path = folder / "model.safetensors"
    wide = {name: tensor.clone() for name, tensor in load_file(path).items()}
    narrow = {name: tensor.bfloat16() for name, tensor in wide.items()}
    save_file(narrow, path)
    assert architecture.checkpoint_dtype(folder) == torch.bfloat16
    save_file(narrow | {"lm_head.weight": wide["lm_head.weight"]}, path)
    assert architecture.checkpoint_dtype(folder) == torch.float32


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/pod/box", {"pod/cpu.max": "450000 100000\n", "pod/box/cpu.max": "max 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "600\n", "cpu/cpu.cfs_period_us": "100\n"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, 64),
    ],
)
def test_threads_keep_within_a_containers_quota(tmp_path, monkeypatch, membership, files, threads):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    assert host.threads(64, share=0.5) == threads
