"""What the server is sent."""

import json

import pytest

from protocol.errors import StartupError
from tests.loadtest.scripted import ScriptedServer

FEW = {"concurrency": 1, "requests": 6, "output_tokens": "3"}


def words(exchange):
    return exchange.body["messages"][0]["content"].split()[1:]


def shared(*prompts):
    return next(i for i, each in enumerate(zip(*prompts, strict=False)) if len(set(each)) > 1)


@pytest.mark.parametrize(
    ("server", "api"),
    [
        ({}, "chat"),
        ({"count": lambda text: len(text.split()) + text.count("student")}, "chat"),
        ({"refuses": ("messages",)}, "completions"),
        ({"count": len}, "token-ids"),
        ({"count": len, "refuses": ("return_token_ids",)}, "token-ids"),
        ({"refuses": ("ignore_eos", "max_tokens")}, "chat"),
    ],
)
def test_prompts_have_the_stated_length_however_the_server_counts(measure, server, api):
    server = ScriptedServer(**server)
    results = measure(server, input_tokens="3000", **FEW)
    assert results.api == api
    assert [each.prompt_tokens for each in server.exchanges] == [3000] * 6
    assert results.runs[0].summary.output_tokens == 18


def test_lengths_that_cannot_be_exact_come_close_and_are_noted(measure):
    server = ScriptedServer(count=len, refuses=("prompt",))
    (run,) = measure(server, input_tokens="3000", **FEW).runs
    assert run.summary.prompt_tokens / 6 == pytest.approx(3000, rel=0.02)
    assert "did not have the stated length" in run.notes[0]


def test_no_prompt_repeats_between_runs_though_the_lengths_do(measure):
    servers = [ScriptedServer(), ScriptedServer()]
    for server in servers:
        measure(server, input_tokens="50-90", shared_prefix=30, **FEW)
    for first, second in zip(*(server.exchanges for server in servers), strict=True):
        assert first.prompt_tokens == second.prompt_tokens
        assert shared(words(first), words(second)) < 8


def test_a_shared_prefix_has_the_stated_length(measure):
    server = ScriptedServer()
    measure(server, input_tokens="100", shared_prefix=64, **FEW)
    assert shared(*map(words, server.exchanges)) == 64


def test_a_mooncake_trace_keeps_its_times_and_its_sharing(measure, tmp_path):
    rows = [(0, 1300, [0, 1, 2]), (500, 1100, [0, 1, 3]), (4000, 600, [0, 4])]
    trace = tmp_path / "trace.jsonl"
    trace.write_text(
        "\n".join(
            json.dumps({"timestamp": at, "input_length": n, "output_length": 8, "hash_ids": ids})
            for at, n, ids in rows
        )
    )
    server = ScriptedServer()
    measure(server, trace=trace, time_scale=0.5, input_scale=0.5, output_scale=0.25)
    first, second, third = server.exchanges
    assert [each.prompt_tokens for each in server.exchanges] == [650, 550, 300]
    assert third.arrived - first.arrived == pytest.approx(2.0, abs=0.002)
    assert 512 <= shared(words(first), words(second)) < 520
    assert 256 <= shared(words(first), words(third)) < 264
    assert first.body["max_tokens"] == 2


def test_a_later_turn_follows_the_real_answer_after_the_pause(measure):
    server = ScriptedServer()
    settings = FEW | {"requests": 5}
    (run,) = measure(server, input_tokens="20", turns=3, think_time="2s", **settings).runs
    assert [len(each.body["messages"]) for each in server.exchanges] == [1, 3, 5, 1, 3]
    first, second = server.exchanges[:2]
    answer = {"role": "assistant", "content": " tok tok tok"}
    assert second.body["messages"][:2] == [*first.body["messages"], answer]
    assert second.arrived - first.deliveries[-1] == pytest.approx(2.0, abs=0.002)
    assert (run.summary.ttft.max, run.notes) == (pytest.approx(0.1), [])


def test_tokens_with_no_text_are_timed_and_continued_by_their_ids(measure):
    server = ScriptedServer(word="")
    (run,) = measure(server, api="token-ids", input_tokens="20", turns=2, **FEW).runs
    first, second = (each.body["prompt"] for each in server.exchanges[:2])
    assert second[:23] == [*first, 0, 1, 2]
    assert (run.summary.errors, run.summary.ttft.max) == ({}, pytest.approx(0.1))


def test_the_turns_after_a_failed_one_are_misses(measure):
    (run,) = measure(ScriptedServer(fault=lambda _: "reset"), turns=3, **FEW).runs
    assert run.summary.errors == {
        "an earlier turn failed": 4,
        "cut off: the connection was lost": 2,
    }


def test_a_files_requests_are_sent_as_written_but_fresh(measure, tmp_path):
    trace = tmp_path / "requests.jsonl"
    trace.write_text(
        '{"model": "other", "prompt": "Once", "temperature": 0.5, "max_tokens": 4}\n'
        '{"custom_id": "a", "body": {"messages": [{"role": "user", "content": "Why?"}]}}\n'
    )
    server = ScriptedServer()
    measure(server, trace=trace, concurrency=1, requests=3, extra_body={"seed": 1})
    first, second, again = (each.body for each in server.exchanges)
    assert first["prompt"].endswith("\nOnce")
    assert (first["model"], first["temperature"], first["seed"]) == ("scripted", 0.5, 1)
    assert second["messages"][0]["content"].endswith("\nWhy?")
    assert not {"ignore_eos", "max_tokens"} & set(second)
    assert again["prompt"] != first["prompt"]


def test_only_default_lengths_are_cut_to_the_models_context(measure):
    fitted, stated = ScriptedServer(context=512), ScriptedServer(context=512)
    assert "within 512 tokens" in measure(fitted, **FEW).workload
    measure(stated, input_tokens="600", **FEW)
    assert max(each.prompt_tokens for each in fitted.exchanges) == 512 - 3
    assert stated.exchanges[0].prompt_tokens == 600


def test_the_key_is_sent_and_never_shown_or_saved(measure):
    results = measure(ScriptedServer(key="right"), api_key="right", url="127.0.0.1/?k=hid", **FEW)
    assert results.failure is None
    assert b"right" not in results.to_json()
    assert b"hid" not in results.to_json()
    with pytest.raises(StartupError, match=r"HTTP 401: bad key Bearer \*\*\* .*--api-key"):
        measure(ScriptedServer(key="right"), api_key="wrong", **FEW)


def test_a_server_that_refuses_everything_is_quoted(measure):
    with pytest.raises(StartupError, match=r"HTTP 400: unknown .*stream_options"):
        measure(ScriptedServer(refuses=("stream_options",)), **FEW)
