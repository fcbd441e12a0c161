import json
from collections import Counter

import pytest

from benchmarks.commands import main
from benchmarks.errors import BenchmarkError
from benchmarks.lora import ADAPTERS, compare_lora
from benchmarks.options import compare_options
from benchmarks.peers import compare_peers, ratios_to_best_peer
from benchmarks.workloads import BATCH, PREFILL, PREFIX, SOLO, read_vocabulary
from tests.benchmarks.fake_server import fake_server
from tests.support.endpoints import MODEL
from tests.support.fake_cell import fake_cell, text_folder

VOCABULARY = range(100, 1000)


@pytest.fixture
def requests():
    return []


@pytest.fixture
def server(requests):
    with fake_server(requests) as server:
        yield server


async def test_servers_take_turns_at_the_same_fresh_prompts(server, requests):
    with fake_server(requests) as peer:
        await compare_peers({"tercet": server.url, "peer": peer.url}, [SOLO], VOCABULARY, rounds=3)

    ours, theirs = f"model-{server.server_port}", f"model-{peer.server_port}"
    timed = requests[2:]
    assert [request["model"] for request in timed] == [ours, theirs, theirs, ours, ours, theirs]
    assert {(each["max_tokens"], each["temperature"], each["ignore_eos"]) for each in timed} == {
        (128, 0, True)
    }
    prompts = [tuple(request["prompt"]) for request in requests]
    assert prompts[::2] == prompts[1::2]
    assert len(set(prompts)) == 4


async def test_a_shared_prefix_is_seen_before_it_is_timed(server, requests):
    await compare_peers({"tercet": server.url}, [PREFIX], VOCABULARY, rounds=3)

    seen, *timed = requests[-17:]
    assert len(seen["prompt"]) == 1024
    assert all(request["prompt"][:-32] == seen["prompt"] for request in timed)
    assert len({tuple(request["prompt"]) for request in timed}) == 16


@pytest.mark.parametrize("count", ["prompt_tokens", "completion_tokens"])
async def test_a_miscounted_reply_fails_the_run(server, count):
    server.usage_errors[count] = -1
    with pytest.raises(BenchmarkError, match=f"{server.url} counted"):
        await compare_peers({"tercet": server.url}, [SOLO], VOCABULARY, rounds=3)


async def test_a_batch_is_spread_evenly_over_the_adapters(server, requests):
    with fake_server([]) as plain:
        report = await compare_lora(plain.url, server.url, VOCABULARY, rounds=1)

    models = Counter(request["model"] for request in requests[2 * BATCH.streams :])
    assert models == {f"model-{server.server_port}": 16, **dict.fromkeys(ADAPTERS, 4)}
    assert next(iter(report.figures["share_of_base"].items())) == ("base, without LoRA", 1)


def test_ratio_is_of_medians_and_to_the_fastest_peer():
    rates = {"tercet": [30, 1, 900], "tercet bf16": [40], "slow": [10, 10, 999], "fast": [20, 20, 2]}
    assert ratios_to_best_peer(rates) == {"tercet": 1.5, "tercet bf16": 2}


def test_prefill_counts_its_prompt_and_the_rest_their_output():
    assert [each.counted_tokens for each in (SOLO, BATCH, PREFILL, PREFIX)] == [128, 1024, 1024, 512]


def test_prompts_hold_no_special_tokens():
    assert read_vocabulary(text_folder(MODEL)) == list(range(17, 49152))


async def test_variants_do_not_share_cached_prompts(server, requests):
    await compare_options(server.url, VOCABULARY, rounds=3)
    assert len({(request["cache_salt"], *request["prompt"]) for request in requests}) == len(requests)


async def test_a_compilation_fails_the_run(server, requests):
    server.metrics = lambda: f'tercet_compilations_total{{worker="a"}} {8 if requests else 7}\n'
    with pytest.raises(BenchmarkError, match="moved from 7 to 8"):
        await compare_options(server.url, VOCABULARY, rounds=3)


async def test_a_server_that_counts_no_compilations_is_refused(server):
    server.metrics = lambda: "other_total 1\n"
    with pytest.raises(BenchmarkError, match="has no tercet_compilations_total"):
        await compare_options(server.url, VOCABULARY, rounds=3)


@pytest.mark.slow
def test_command_line_measures_the_real_scheduler(server, tmp_path, capsys):
    figures = tmp_path / "figures.json"
    with fake_cell() as cell:
        servers = [f"tercet={cell.http_url}", f"a|b={server.url}/v1"]
        main(["peers", *servers, "--model", MODEL, "--workloads", "solo", "--json", str(figures)])

    written = json.loads(figures.read_text())
    solo = written["workloads"]["solo"]
    assert len(solo["tokens_per_second"]["tercet"]["rounds"]) == 3
    table = capsys.readouterr().out
    assert r"| tercet | a\|b |" in table
    assert f"{solo['ratios_to_best_peer']['tercet']:.2f}×" in table
    assert [min(limits.values()) > 0 for limits in solo["limits"]] == [True] * 3
    assert written["processor"] in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["peers", "tercet"], "is not NAME=URL"),
        (["peers", "tercet=localhost:8000"], "is not a URL"),
        (["options", "http://localhost", "--rounds", "2"], "3 rounds or more"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
