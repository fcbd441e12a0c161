"""A prefill replica and a decode replica, each on two Ray nodes. Run it with `make test-hosts`."""

import secrets
from contextlib import ExitStack

import numpy as np
import pytest
from scipy.special import log_softmax

from deploy.network import Network
from tercet.v1 import inference_pb2 as pb
from tercet_common.model_files import read_json
from tests.hosts.nodes import RAY_PORT, Node
from tests.support.checkpoints import tiny_checkpoint, transformers_logits
from tests.support.endpoints import Endpoints, wait_until
from tests.support.processes import START_SECONDS, TERCET, tercet
from tests.support.tiny_tokenizers import write_folder
from tests.support.vision_models import assert_is_transformers, chat, photo, vision_checkpoint

PROMPT = np.random.default_rng(0).integers(3, 300, 40).tolist()
# A sum of two shards has no order, so the second has the first's bits on each of its ranks.
MESHES = {"prefill": ["-tp", "2"], "decode": ["-tp", "2", "-dp", "2"]}


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    vocab_size = write_folder(folder).get_vocab_size()
    return tiny_checkpoint(folder, "llama", vocab_size=vocab_size, max_position_embeddings=1024)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("RAY_worker_niceness", "0")
        yield Network(tmp_path_factory.mktemp("network"))


def request(max_tokens):
    options = {"temperature": 1, "seed": 3, "ignore_eos": True, "logprobs": 1}
    return pb.GenerateRequest(prompts=[{"token_ids": {"ids": PROMPT}}], max_tokens=max_tokens, **options)


def test_two_hosts_hand_over_to_two_hosts_and_a_lost_node_moves_its_stream(model, network, tmp_path):
    with ExitStack() as stack:
        workers, nodes = {}, {}
        for role, mesh in MESHES.items():
            head = stack.enter_context(Node(network, f"{role}-0", tmp_path))
            nodes[role] = head, stack.enter_context(Node(network, f"{role}-1", tmp_path, head))
            hosts = ["--nnodes=2", f"--master-addr={head.ip}", f"--ray-address={head.ip}:{RAY_PORT}"]
            sizes = [
                "--dtype=float32",
                "--max-num-batched-tokens=4",
                "--max-num-seqs=2",
                f"--weights-dir={tmp_path}",
            ]
            workers[role] = head.start(
                "worker",
                *TERCET,
                "worker",
                model,
                f"--host={head.ip}",
                f"--role={role}",
                *mesh,
                *hosts,
                *sizes,
            )
        for worker in workers.values():
            worker.wait_for("Ready")
        addresses = [f"{head.ip}:50061" for head, _ in nodes.values()]
        flags = [
            "--min-handover-tokens=8",
            "--heartbeat-timeout=30",
            "--step-timeout=40",
            "--admin-key=key",
            "--worker-addresses",
            *addresses,
        ]
        scheduler = stack.enter_context(tercet("scheduler", model, *flags))
        scheduler.wait_for("gRPC")
        cell = Endpoints("127.0.0.1:8000", "127.0.0.1:50051")
        wait_until(lambda: sum(each.live for each in cell.status().workers) == 2, START_SECONDS)

        # Every host loads its own part of new weights, which are those that are checked below.
        sizes = {
            "vocab_size": read_json(model / "config.json")["vocab_size"],
            "max_position_embeddings": 1024,
        }
        model = tiny_checkpoint(tmp_path / "trained", "llama", seed=1, **sizes)
        update = pb.UpdateWeightsFromDiskRequest(model_path="trained")
        cell.stub.UpdateWeightsFromDisk(update, metadata=[("authorization", "Bearer key")], timeout=120)

        (whole,) = cell.stub.Generate(request(600)).choices
        counts = cell.metric("tercet_handovers_total"), cell.metric("tercet_kv_transfer_failures_total")
        assert counts == (1, 0), scheduler.output
        assert [each.tokens_computed for each in cell.status().workers if each.address == addresses[1]] == [
            599
        ]
        tokens = list(whole.token_ids)
        expected = log_softmax(transformers_logits(model, PROMPT + tokens)[len(PROMPT) - 1 : -1], axis=1)
        logprobs = [entry.logprob for entry in whole.logprobs]
        np.testing.assert_allclose(logprobs, expected[np.arange(600), tokens], atol=1e-3, rtol=0)

        stream = cell.stub.StreamGenerate(pb.StreamGenerateRequest(request=request(600)))
        wait_until(lambda: cell.metric("tercet_generation_tokens_total") >= 610)
        nodes["decode"][1].kill()
        assert [entry for message in stream for piece in message.choices for entry in piece.logprobs] == list(
            whole.logprobs
        )
        assert cell.metric("tercet_migrations_total") == 1
        assert workers["decode"].process.wait(180) != 0

        workers["prefill"].process.terminate()
        assert workers["prefill"].process.wait(60) == 0, workers["prefill"].output


def test_two_hosts_share_a_vision_tower(network, tmp_path):
    (folder := tmp_path / "model").mkdir()
    model, parts = vision_checkpoint(folder, "llava"), [photo(40, 24), "and", photo(17, 50, seed=1)]
    with Node(network, "tower-0", tmp_path) as head, Node(network, "tower-1", tmp_path, head):
        hosts = ["--nnodes=2", f"--master-addr={head.ip}", f"--ray-address={head.ip}:{RAY_PORT}", "-tp", "2"]
        sizes = ["--dtype=float32", "--max-num-batched-tokens=4", "--max-num-seqs=2", "--kv-staging-tokens=0"]
        head.start("worker", *TERCET, "worker", model, f"--host={head.ip}", *hosts, *sizes).wait_for("Ready")
        flags = ["--heartbeat-timeout=30", "--step-timeout=40", f"--worker-addresses={head.ip}:50061"]
        with tercet("scheduler", model, *flags) as scheduler:
            scheduler.wait_for("gRPC")
            cell = Endpoints("127.0.0.1:8000", "127.0.0.1:50051")
            wait_until(lambda: any(each.live for each in cell.status().workers), START_SECONDS)
            options = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 0}
            reply = cell.stub.Generate(pb.GenerateRequest(prompts=[chat(*parts)], **options))
    assert_is_transformers(reply, model, parts)


def test_two_hosts_restore_their_parts_from_host_memory_and_after_a_restart_from_disk(
    model, network, tmp_path
):
    with Node(network, "tiers-0", tmp_path) as head, Node(network, "tiers-1", tmp_path, head):
        hosts = ["--nnodes=2", f"--master-addr={head.ip}", f"--ray-address={head.ip}:{RAY_PORT}", "-tp", "2"]
        sizes = ["--dtype=float32", "--max-num-batched-tokens=4", "--max-num-seqs=2"]
        tiers = ["--kv-offloading-size=0.01", f"--kv-offloading-dir={tmp_path}/kv"]
        command = *TERCET, "worker", model, f"--host={head.ip}", *hosts, *sizes, *tiers

        def served():
            """Gives a new scheduler's reply, and the tokens restored from host memory and from disk."""
            flags = ["--heartbeat-timeout=30", "--step-timeout=40", f"--worker-addresses={head.ip}:50061"]
            with tercet("scheduler", model, *flags) as scheduler:
                scheduler.wait_for("gRPC")
                cell = Endpoints("127.0.0.1:8000", "127.0.0.1:50051")
                wait_until(
                    lambda: any(each.live and not each.listing_tiers for each in cell.status().workers),
                    START_SECONDS,
                )
                reply = cell.stub.Generate(request(6))
                wait_until(lambda: [tier.blocks for tier in cell.status().workers[0].tiers] == [2, 2])
                restored = "tercet_cached_tokens_by_source_total"
                return reply.choices, [cell.metric(restored, source=each) for each in ("host", "disk")]

        (worker := head.start("worker", *command)).wait_for("Ready")
        expected, restored = served()
        assert restored == [0, 0]
        assert served() == (expected, [32, 0])
        assert len({path.name.split("-")[0] for path in (tmp_path / "kv").iterdir()}) == 2

        worker.process.terminate()
        assert worker.process.wait(60) == 0, worker.output
        head.start("restarted", *command).wait_for("Ready")
        assert served() == (expected, [0, 32])
