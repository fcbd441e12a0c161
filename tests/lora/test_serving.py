"""Adapters as clients and operators meet them, on the real scheduler with fake workers."""

import json
import shutil

import grpc
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tercet
from tercet_cli.main import main
from tercet_common.errors import StartupError
from tercet_common.settings import LoraModule
from tests.lora.folders import CONFIG, WEIGHTS, matrices, write_adapter
from tests.support.endpoints import wait_until
from tests.support.fake_adapters import lora_limits
from tests.support.fake_cell import fake_cell

WITH_LORA = {"lora_limits": lora_limits()}


def stride(client, name):
    """By how much the fake worker counts: 1, and the adapter's number."""
    return client.generate([100], model=name, max_tokens=1).choices[0].token_ids[0] - 100


def refusal(call, *arguments, **options):
    with pytest.raises(tercet.TercetError) as caught:
        call(*arguments, **options)
    return caught.value


def test_an_adapter_is_listed_and_chosen_by_model(client, http):
    cards = http.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("base", None), ("first", "base")]
    assert http.get("/v1/models/first").json() == cards[1]
    assert [(each.name, each.rank) for each in client.model_info().lora_adapters] == [("first", 2)]
    body = {"model": "first", "prompt": [100], "max_tokens": 2, "return_token_ids": True}
    reply = http.post("/v1/completions", json=body).json()
    assert (reply["model"], reply["choices"][0]["token_ids"]) == ("first", [102, 104])
    assert (stride(client, "base"), stride(client, None)) == (1, 1)
    assert client.tokenize("Hello", model="first") == client.tokenize("Hello")
    assert refusal(stride, client, "second").code == grpc.StatusCode.NOT_FOUND


def test_the_command_line_names_an_adapter_by_its_own_flag(shared_fake, capsys, monkeypatch):
    monkeypatch.setenv("TERCET_MODEL", "a folder that roles read")
    line = ["generate", "Hi", "--json", "--max-tokens=1", f"--address={shared_fake.grpc_address}"]
    for flags, name in [([], "base"), (["--model-name=first"], "first")]:
        assert main(line + flags) == 0
        assert json.loads(capsys.readouterr().out)["model"] == name


def test_loading_and_unloading_over_http(client, http, root):
    body = {"lora_name": "org/new", "lora_path": str(write_adapter(root / "new", 5))}
    assert http.post("/v1/load_lora_adapter", json=body).status_code == 200
    assert stride(client, "org/new") == 6
    again = http.post("/v1/load_lora_adapter", json=body)
    assert (again.status_code, again.json()["error"]["param"]) == (400, "lora_name")
    codes = [http.post("/v1/unload_lora_adapter", json={"lora_name": "org/new"}).status_code for _ in "12"]
    assert codes == [200, 404]
    assert refusal(stride, client, "org/new").code == grpc.StatusCode.NOT_FOUND


async def test_loading_and_unloading_with_the_async_client(shared_fake, root):
    write_adapter(root / "async", 5)
    async with tercet.AsyncClient(shared_fake.grpc_address) as client:
        loaded = await client.load_lora_adapter("async", "async")
        assert loaded.adapter in (await client.model_info()).lora_adapters
        await client.unload_lora_adapter("async")
        assert loaded.adapter not in (await client.model_info()).lora_adapters


def test_cached_prefixes_go_by_an_adapters_contents_and_not_its_name(client, root):
    def run(name, number, **config):
        write_adapter(root / "changing", number, **config)
        client.load_lora_adapter(name, "changing", load_inplace=True)
        reply = client.generate(list(range(7, 47)), model=name, max_tokens=1)
        return reply.usage.cached_tokens, reply.choices[0].token_ids[0] - 46

    assert [run("a", 3), run("a", 3), run("a", 4), run("b", 3)] == [(0, 4), (32, 4), (0, 5), (32, 4)]
    assert run("b", 3, lora_alpha=5) == (0, 4)


def test_a_request_keeps_the_adapter_that_it_began_with(client, shared_fake, root):
    client.load_lora_adapter("a", str(write_adapter(root / "old", 3)))
    shared_fake.worker.paused = True
    with client.stream_generate([100], model="a", max_tokens=5) as stream:
        wait_until(lambda: shared_fake.status().requests_running)
        client.load_lora_adapter("a", str(write_adapter(root / "newer", 7)), load_inplace=True)
        client.unload_lora_adapter("a")
        shared_fake.worker.paused = False
        tokens = [token for message in stream for each in message.choices for token in each.token_ids]
    assert tokens == [104, 108, 112, 116, 120]


def test_the_gateways_gauge_names_the_adapters_that_run_and_wait(client, http, shared_fake, root):
    def labels():
        families = list(text_string_to_metric_families(http.get("/metrics").text))
        (family,) = [each for each in families if each.name == "tercet_lora_requests_info"]
        (as_vllms,) = [each for each in families if each.name == "vllm:lora_requests_info"]
        assert as_vllms.samples[0].labels == family.samples[0].labels
        return family.samples[0].labels

    for number, name in enumerate(["second", "third"], 2):
        client.load_lora_adapter(name, str(write_adapter(root / name, number)))
    assert labels() == {"max_lora": "2", "running_lora_adapters": "", "waiting_lora_adapters": ""}
    shared_fake.worker.step_seconds, streams = 0.02, []
    try:
        for name in ("second", "first", "third"):
            streams.append(client.stream_generate([100], model=name, max_tokens=8000, ignore_eos=True))
            wait_until(lambda name=name: name in str(labels()))
        expected = {"running_lora_adapters": "first,second", "waiting_lora_adapters": "third"}
        wait_until(lambda: labels() == {"max_lora": "2", **expected})
    finally:
        shared_fake.worker.step_seconds = 0
        for stream in streams:
            stream.close()


@pytest.mark.parametrize("name", ["", "base", "a,b", "a\nb", "x" * 257])
def test_a_bad_name_is_refused(client, root, name):
    error = refusal(client.load_lora_adapter, name, str(write_adapter(root / "sound")), load_inplace=True)
    assert (error.code, error.field) == (grpc.StatusCode.INVALID_ARGUMENT, "lora_name")


@pytest.mark.parametrize("path", ["", "absent", "a\0b", "x" * 300, "x/" * 3000, f"sound/{CONFIG}"], ids=len)
def test_a_path_that_is_no_folder_is_refused(client, root, path):
    write_adapter(root / "sound")
    error = refusal(client.load_lora_adapter, "a", path)
    assert (error.code, error.field) == (grpc.StatusCode.INVALID_ARGUMENT, "lora_path")


def test_no_path_or_link_leads_out_of_the_folder(client, http, root):
    outside = write_adapter(root.with_name(f"{root.name}-sibling"))
    (root / "linked").symlink_to(outside)
    for name in (CONFIG, WEIGHTS):
        (write_adapter(root / f"linked-{name}") / name).unlink()
        (root / f"linked-{name}" / name).symlink_to(outside / name)
    paths = [str(outside), f"../{outside.name}", f"{root}/../{outside.name}", "../absent", "linked"]
    errors = [
        refusal(client.load_lora_adapter, "a", path)
        for path in [*paths, f"linked-{CONFIG}", f"linked-{WEIGHTS}"]
    ]
    assert len({(error.code, error.message) for error in errors}) == 1
    assert errors[0].code == grpc.StatusCode.PERMISSION_DENIED
    body = {"lora_name": "a", "lora_path": "linked"}
    assert http.post("/v1/load_lora_adapter", json=body).status_code == 403


def test_links_within_the_folder_are_followed_as_a_hub_cache_needs(client, root):
    blobs = write_adapter(root / "blobs", 6)
    (root / "snapshot").mkdir()
    for name in (CONFIG, WEIGHTS):
        (root / "snapshot" / name).symlink_to(f"../{blobs.name}/{name}")
    client.load_lora_adapter("a", "blobs/../snapshot")
    assert stride(client, "a") == 7


def test_a_failed_replacement_leaves_the_adapter_and_its_streams_alone(client, root):
    client.load_lora_adapter("a", str(write_adapter(root / "replaced", 3)))
    with client.stream_generate([100], model="a", max_tokens=200) as stream:
        (root / "replaced" / WEIGHTS).write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
        error = refusal(client.load_lora_adapter, "a", "replaced", load_inplace=True)
        tokens = [token for message in stream for each in message.choices for token in each.token_ids]
    assert (error.code, "damaged" in error.message) == (grpc.StatusCode.INVALID_ARGUMENT, True)
    assert (tokens, stride(client, "a")) == (list(range(104, 904, 4)), 4)


def test_without_a_folder_nothing_is_loaded_or_unloaded_and_workers_need_lora(model, tmp_path):
    modules = (LoraModule(name="a", path=str(write_adapter(tmp_path)), base_model_name="parent"),)
    with (
        fake_cell(model=model, workers=[WITH_LORA, {}], num_live=1, lora_modules=modules) as cell,
        tercet.Client(cell.grpc_address) as client,
    ):
        errors = (
            refusal(client.load_lora_adapter, "b", str(tmp_path)),
            refusal(client.unload_lora_adapter, "a"),
        )
        for error in errors:
            assert (error.code, "--lora-dir" in error.message) == (grpc.StatusCode.PERMISSION_DENIED, True)
        card = httpx.get(f"{cell.http_url}/v1/models/a", trust_env=False, verify=False).json()
        assert (card["parent"], stride(client, "a")) == ("parent", 2)
        wait_until(lambda: any("--enable-lora" in worker.detail for worker in cell.status().workers))


def test_a_worker_that_joins_later_gets_an_adapter_whose_files_are_gone(model, tmp_path):
    options = {"workers": [WITH_LORA], "lora_dir": str(tmp_path), "worker_wait_timeout": 30}
    with fake_cell(model=model, **options) as cell, tercet.Client(cell.grpc_address) as client:
        client.load_lora_adapter("a", str(write_adapter(tmp_path / "a", 4)))
        assert stride(client, "a") == 5
        shutil.rmtree(tmp_path / "a")
        cell.run(cell.worker.stop())
        wait_until(lambda: not cell.status().ready)
        cell.run(cell.worker.start(int(cell.worker.address.rpartition(":")[2])))
        assert stride(client, "a") == 5


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [({"use_dora": True}, "DoRA"), ({"tensors": matrices(rank=9), "r": 9}, "--max-lora-rank is 8")],
)
def test_a_cell_does_not_start_without_an_adapter_that_it_was_given(model, tmp_path, adapter, cause):
    modules = (LoraModule(name="a", path=str(write_adapter(tmp_path, **adapter))),)
    with (
        pytest.raises(StartupError, match=f"--lora-modules: the adapter 'a' .*{cause}"),
        fake_cell(model=model, workers=[WITH_LORA], num_live=0, lora_modules=modules) as cell,
    ):
        wait_until(lambda: cell.has_stopped)
