"""What the CPU backend adds to the engine: its kernels, and its ways of holding weights."""

import os
import subprocess
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from engines.torch.batch import Batch, Span
from engines.torch.cpu import weights
from engines.torch.cpu.attention import PagedAttention
from engines.torch.cpu.kernels import compiling
from engines.torch.cpu.kernels.rows import silu_gate
from engines.torch.cpu.kernels.vectors import MULTIPLIES_PAIRS, as_array
from tests.support.engines import generate, running
from tests.support.models import write_tokenizer
from tests.support.reference import Reference, random_prompt


@pytest.mark.parametrize("by_library", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_a_product_of_any_shape_equals_torchs(monkeypatch, seed, by_library):
    monkeypatch.setattr(weights, "matrix_hardware", lambda _: by_library)
    random = np.random.default_rng(seed)
    outputs, inputs = random.choice([1, 17, 64, 100]), random.choice([1, 33, 769, 1600])
    counts = random.choice([0, 1, 2, 3, 5, 7, 12, 97, 200], size=random.choice([1, 4]))
    matrices = torch.from_numpy(random.standard_normal((len(counts), outputs, inputs), np.float32))
    x = random.standard_normal((counts.sum(), inputs), np.float32)
    packed = weights.Packed(weights.Packer(torch.float32, threads=1 + seed % 3), [matrices])
    parts = torch.from_numpy(x).split(counts.tolist())
    expected = torch.cat([rows @ matrix.T for rows, matrix in zip(parts, matrices, strict=True)])
    np.testing.assert_allclose(packed(x, counts), expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_a_product_in_pairs_rounds_its_inputs_and_nothing_else(monkeypatch, seed):
    monkeypatch.setattr(weights, "matrix_hardware", lambda _: False)
    random = np.random.default_rng(seed)
    outputs, inputs = random.choice([1, 17, 64, 100]), random.choice([2, 33, 34, 1538, 3200])
    counts = random.choice([0, 1, 2, 3, 5, 7, 12, 97, 200], size=random.choice([1, 4]))
    matrices = torch.from_numpy(random.standard_normal((len(counts), outputs, inputs))).bfloat16()
    x = torch.from_numpy(random.standard_normal((50, inputs), np.float32))
    rows = random.integers(len(x), size=counts.sum())
    packed = weights.Packed(weights.Packer(torch.bfloat16, threads=1 + seed % 3), [matrices])
    parts = (x if inputs % 2 else x.bfloat16())[rows].double().split(counts.tolist())
    expected = [part @ matrix.T for part, matrix in zip(parts, matrices.double(), strict=True)]
    np.testing.assert_allclose(packed(x.numpy(), counts, rows), torch.cat(expected), atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", range(10))
def test_attention_in_any_chunks_over_stale_blocks_equals_torchs(seed, dtype):
    random = np.random.default_rng(seed)
    block_size, size = int(random.choice([1, 2, 5, 16, 32, 48])), int(random.choice([8, 64, 80]))
    length, window = int(random.integers(1, 120)), [None, 7, 40][seed % 3]
    shape = SimpleNamespace(heads=6, kv_heads=2, head_size=size)
    heads = torch.from_numpy(random.standard_normal((length, 10, size), np.float32))
    heads = heads.to(dtype).float()
    blocks = random.permutation(length // block_size + 1)
    cache = torch.full((len(blocks) + 4, 1, 2, 2, block_size * size), torch.nan, dtype=dtype)
    outputs = []
    for start, end in pairwise(np.unique([0, *random.integers(length, size=4), length]).tolist()):
        at = np.arange(start, end)
        slots = blocks[at // block_size] * block_size + at % block_size
        batch = Batch(at, at, slots, [Span(0, start, end, blocks.tolist())], 0, at[:0], at[:0])
        paged, own = PagedAttention(as_array(cache), shape, batch, 2), heads[start:end].numpy()
        unturned = np.zeros((len(at), size), np.float32)
        paged.store(0, own, unturned + 1, unturned)
        outputs.append(paged.attend(0, own, window, 0.125))
    seen = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *heads.transpose(0, 1).split([6, 2, 2]), seen, scale=0.125, enable_gqa=True
    )
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    np.testing.assert_allclose(
        np.concatenate(outputs), expected.transpose(0, 1).flatten(1), atol=tolerance
    )


def test_the_gate_keeps_float32s_precision_over_its_whole_range():
    gate = torch.cat([torch.linspace(-50, 50, 10_001), torch.tensor([-1e30, -200, 200, 1e30])])
    out = np.empty((1, len(gate)), np.float32)
    silu_gate(torch.cat([gate, torch.ones_like(gate)])[None].numpy(), out)
    expected = torch.nn.functional.silu(gate.double())
    np.testing.assert_allclose(out[0], expected, rtol=5e-7, atol=1e-24)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16], ids=str)
async def test_16_bit_weights_lose_nothing_in_float32(checkpoint, tmp_path, stored):
    narrow, wide = write_tokenizer(tmp_path / "narrow"), write_tokenizer(tmp_path / "wide")
    model = AutoModelForCausalLM.from_pretrained(checkpoint("granitemoe"), dtype=stored)
    model.save_pretrained(narrow)
    model.float().save_pretrained(wide)
    outputs = []
    for folder in (narrow, wide):
        async with running(folder) as engine:
            outputs.append(await generate(engine, random_prompt(70), 8, logprobs=3))
    assert outputs[0].logprobs == outputs[1].logprobs


@pytest.mark.slow
@pytest.mark.parametrize("by_library", [False, True])
async def test_bfloat16_stays_within_its_rounding(llama, monkeypatch, by_library):
    monkeypatch.setattr(weights, "matrix_hardware", lambda _: by_library)
    prompt = random_prompt(2 * weights.LIBRARY_ROWS)
    async with running(llama, dtype="bfloat16") as engine:
        output = await generate(engine, prompt, 1, prompt_logprobs=0)
    ours = torch.tensor([each.logprob for each in output.prompt_logprobs])
    exact, rounded = (
        Reference(llama, dtype).logprobs(prompt)[range(len(ours)), prompt[1:]]
        for dtype in ("float32", "bfloat16")
    )
    assert (ours - exact).abs().mean() < 1.2 * (rounded - exact).abs().mean()


@pytest.mark.slow
async def test_only_the_step_thread_has_a_team_of_threads(llama):
    before = torch.get_num_threads()
    async with running(llama):
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == before


@pytest.mark.slow
@pytest.mark.skipif(not MULTIPLIES_PAIRS, reason="the other tests cover this processor's way")
def test_kernels_are_right_on_a_processor_with_only_avx2():
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    command = [sys.executable, "-m", "pytest", "-n0", "-m", "not slow", __file__]
    subprocess.run(command, env=os.environ | older, check=True)


@pytest.mark.slow
def test_kernels_run_where_nothing_can_be_cached(tmp_path):
    (tmp_path / "file").touch()
    script = (
        "import numpy as np; from engines.torch.cpu.kernels.rows import normalise; "
        "x = np.full((1, 4), 3, 'f'); normalise(x, x.copy(), 0.0, x); assert (x == 3).all()"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "file")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_a_change_to_any_kernel_source_leaves_the_old_machine_code_unused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiling, "__file__", str(tmp_path / "compiling.py"))
    folders = []
    for source in ("WIDTH = 16", "WIDTH = 16", "WIDTH = 32"):
        (tmp_path / "vectors.py").write_text(source)
        folders.append(compiling._cache_folder())
    assert folders[0] == folders[1] != folders[2]
