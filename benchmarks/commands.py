"""The commands of `python -m benchmarks`, and their options."""

import argparse
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

from benchmarks import chaos, failover, front_faults, fronts, limits, routers, soak
from benchmarks.chart import summarize
from benchmarks.cluster import TERCET, Cluster, run_cluster
from benchmarks.control import measure_control
from benchmarks.conversations import ConversationShape, read_words
from benchmarks.disaggregation import Traffic, compare_disaggregation
from benchmarks.embeddings import measure_embeddings
from benchmarks.errors import BenchmarkError
from benchmarks.gpu import command as gpu
from benchmarks.images import compare_images
from benchmarks.lora import measure_lora
from benchmarks.machine import WEIGHTS, ModelCost, has_recurrent_layers
from benchmarks.options import compare_options
from benchmarks.peers import PAUSE_SECONDS, compare_peers
from benchmarks.perplexity import VARIANTS, measure_perplexity, read_windows
from benchmarks.random_checkpoints import SHAPES, write_checkpoint
from benchmarks.replies import RequestShape
from benchmarks.report import Report
from benchmarks.scaling import Load, measure_scaling
from benchmarks.speculation import compare_speculation
from benchmarks.startup import measure_startup
from benchmarks.texts import TEXT_WORKLOADS
from benchmarks.tier_faults import tier_flags
from benchmarks.tiers import Trial, measure_tiers
from benchmarks.weight_update import measure_weight_update
from benchmarks.workloads import STANDARD, WORKLOADS, read_vocabulary
from tercet_common import model_files
from tercet_common.errors import StartupError
from tercet_common.settings import ModelSource

_MIN_ROUNDS = 3
_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_SHAPE = RequestShape(prompt_lengths=range(70, 200), output_tokens=64, logprobs=True)


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://127.0.0.1:8000")
    return text.rstrip("/").removesuffix("/v1")


def _named_url(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not name or not url:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=URL")
    return name, _url(url)


def _rounds(text: str) -> int:
    if not text.isdecimal() or int(text) < _MIN_ROUNDS:
        raise argparse.ArgumentTypeError(f"a median needs {_MIN_ROUNDS} rounds or more, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return float(text)


def build_parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    model = argparse.ArgumentParser(add_help=False)
    model.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="the served model, as a hub name or a folder (default: %(default)s)",
    )
    timed = argparse.ArgumentParser(add_help=False, parents=[common])
    timed.add_argument("--rounds", type=_rounds, default=_MIN_ROUNDS, help="default: %(default)s")

    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(dest="command", required=True)
    peers = commands.add_parser("peers", parents=[timed, model], help="compare Tercet with other servers")
    peers.add_argument("servers", nargs="+", type=_named_url, metavar="NAME=URL", help="the first is Tercet")
    peers.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[each.name for each in STANDARD])
    peers.add_argument(
        "--weights", choices=WEIGHTS, default="16-bit", help="Tercet's, for its share of the machine's limit"
    )
    images = commands.add_parser("images", parents=[timed], help="time the first token about a picture")
    images.add_argument("servers", nargs="+", type=_named_url, metavar="NAME=URL", help="the first is Tercet")
    images.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="default: %(default)s")
    images.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="transformers'")
    images.add_argument("--size", nargs=2, type=int, default=(1280, 960), metavar=("WIDTH", "HEIGHT"))
    options = commands.add_parser("options", parents=[timed, model], help="price sampling and a JSON schema")
    options.add_argument("url", type=_url, metavar="URL", help="a running Tercet")
    drafts = commands.add_parser("speculation", parents=[timed], help="compare cells with and without drafts")
    drafts.add_argument("servers", nargs="+", type=_named_url, metavar="NAME=URL", help="the first is plain")
    drafts.add_argument("--workloads", nargs="+", choices=TEXT_WORKLOADS, default=list(TEXT_WORKLOADS))
    startup = commands.add_parser("startup", parents=[common, model], help="start a cell; time and weigh it")
    startup.add_argument("--kv-cache-tokens", type=int, default=8192, help="default: %(default)s")
    pair = commands.add_parser("disaggregation", parents=[timed, model], help="a pair against mixed workers")
    pair.add_argument("pair", type=_url, metavar="PAIR_URL", help="a cell with a prefill and a decode worker")
    pair.add_argument("mixed", type=_url, metavar="MIXED_URL", help="a cell with two mixed workers")
    commands.add_parser("failover", parents=[timed, model], help="start a cell; kill a stream's worker")
    faults = commands.add_parser("chaos", parents=[common, model], help="start a cell; signal its roles")
    faults.add_argument("--faults", type=int, default=2 * chaos.LAP, help="default: %(default)s, two laps")
    faults.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    endurance = commands.add_parser(
        "soak", parents=[common, model], help="start a cell; overload it for long"
    )
    endurance.add_argument("--minutes", type=float, default=30, help="default: %(default)s")
    for flag, seconds in (
        ("--fault-interval", soak.Schedule.fault_seconds),
        ("--warm-up", soak.Schedule.warm_up_seconds),
    ):
        endurance.add_argument(
            flag, type=_seconds, default=seconds, metavar="SECONDS", help="default: %(default)s"
        )
    endurance.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    commands.add_parser("limits", parents=[common, model], help="start a scheduler; go far past its limits")
    control = commands.add_parser("control", parents=[timed, model], help="keep a sleeping worker busy")
    control.add_argument("--streams", nargs="+", type=int, help="default: 128 256, or 2048 with --fronts")
    control.add_argument("--fronts", type=int, help="instead, price the engine with so many fronts apart")
    control.add_argument("--workers", type=int, default=8, help="with --fronts (default: %(default)s)")
    control.add_argument(
        "--baseline", type=Path, metavar="FOLDER", help="with --fronts: a checkout of another commit"
    )
    routing = commands.add_parser("routers", parents=[common, model], help="start two cells behind a router")
    routing.add_argument("router", metavar="PROGRAM", help="vllm-router, or one with its flags")
    routing.add_argument(
        "--policies", nargs="+", default=routers.POLICIES, help="beside round_robin (default: %(default)s)"
    )
    commands.add_parser("scaling", parents=[timed, model], help="price a token under ten times the load")
    commands.add_parser("lora", parents=[timed, model], help="start two cells; price four LoRA adapters")
    tiers = commands.add_parser("tiers", parents=[common, model], help="start two cells; price the KV tiers")
    tiers.add_argument(
        "--rounds", type=_rounds, default=12, help="of batch, with no reuse (default: %(default)s)"
    )
    tiers.add_argument("--turns", type=_rounds, default=6, help="of each conversation (default: %(default)s)")
    tiers.add_argument("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    commands.add_parser("weights", parents=[timed, model], help="start a cell; update it under a stream")
    commands.add_parser("attention", parents=[timed, model], help="price attention by length and by limit")
    commands.add_parser("experts", parents=[timed], help="price a step by its number of experts")
    gpu.add_options(commands.add_parser("gpu", help="check and time the GPU's kernels"))
    vectors = commands.add_parser("embeddings", parents=[timed], help="compare ways to embed a list of texts")
    vectors.add_argument(
        "servers", nargs="+", type=_named_url, metavar="NAME=URL", help="the first is Tercet"
    )
    vectors.add_argument("--model", default=_EMBEDDER, help="the served model (default: %(default)s)")
    vectors.add_argument("--onnx", type=Path, metavar="FILE", help="the same model, for ONNX Runtime")
    vectors.add_argument("--texts", type=int, default=512, help="default: %(default)s")
    loss = commands.add_parser("perplexity", parents=[common, model], help="price quantization in accuracy")
    loss.add_argument("variants", nargs="*", choices=VARIANTS, help="beside 16 bits (default: all)")
    random = commands.add_parser(
        "checkpoint", parents=[model], help="write random weights in a published model's shapes"
    )
    random.add_argument("shapes", choices=SHAPES, help="--model gives the tokenizer")
    random.add_argument("folder", type=Path, metavar="FOLDER")
    chart = commands.add_parser("chart", help="join runs of `peers` into a table and a chart")
    chart.add_argument("figures", nargs="+", type=Path, metavar="JSON", help="what `peers --json` wrote")
    chart.add_argument("--output", type=Path, required=True, metavar="SVG")
    return parser


def _by_name(servers: list[tuple[str, str]]) -> dict[str, str]:
    if len(urls := dict(servers)) < len(servers):
        raise BenchmarkError("two servers have the same name")
    return urls


async def _run(arguments: argparse.Namespace) -> Report:
    if arguments.command == "speculation":
        texts = [TEXT_WORKLOADS[name] for name in arguments.workloads]
        return await compare_speculation(_by_name(arguments.servers), texts, arguments.rounds)
    if arguments.command == "experts":
        from benchmarks.experts import measure_experts

        return measure_experts(arguments.rounds)
    # The weights are fetched here so that start-up is timed without their download.
    needs_weights = arguments.command in ("startup", "weights", "perplexity", "images", "embeddings")
    folder = model_files.fetch(ModelSource(model=arguments.model), weights=needs_weights)
    if arguments.command == "embeddings":
        urls = _by_name(arguments.servers)
        return measure_embeddings(folder, urls, arguments.onnx, arguments.texts, arguments.rounds)
    if arguments.command == "images":
        urls = _by_name(arguments.servers)
        return await compare_images(
            urls, folder, arguments.dtype, arguments.size, arguments.rounds, PAUSE_SECONDS
        )
    if arguments.command == "perplexity":
        return measure_perplexity(folder, read_windows(folder), arguments.variants or list(VARIANTS))
    if arguments.command == "weights":
        return await measure_weight_update(arguments.model, folder, arguments.rounds)
    if arguments.command == "attention":
        from benchmarks.attention import measure_attention  # Most commands do without JAX.

        return measure_attention(model_files.read_json(folder / "config.json"), arguments.rounds)
    vocabulary = read_vocabulary(folder)
    if arguments.command == "peers":
        workloads = [WORKLOADS[name] for name in arguments.workloads]
        urls = _by_name(arguments.servers)
        is_hybrid = has_recurrent_layers(model_files.read_json(folder / "config.json"))
        cost = None if is_hybrid else replace(_cost_of(folder), weights=WEIGHTS[arguments.weights])
        report = await compare_peers(urls, workloads, vocabulary, arguments.rounds, cost, PAUSE_SECONDS)
        return replace(
            report, figures={"model": arguments.model, "weights": arguments.weights, **report.figures}
        )
    scheduler = (*TERCET, "scheduler", arguments.model)
    sleeper = {"worker": (sys.executable, "-m", "benchmarks.sleeping_worker", arguments.model)}
    if arguments.command == "limits":
        async with run_cluster((*limits.CAPPED, *scheduler, "--disable-log-requests"), sleeper) as cluster:
            return await limits.measure_limits(cluster)
    if arguments.command == "control" and arguments.fronts is not None:
        return await _compare_fronts(arguments, sleeper["worker"], vocabulary)
    if arguments.command == "control":
        async with run_cluster((*scheduler, "--api-server-count=1"), sleeper) as cluster:
            return await measure_control(
                cluster, arguments.streams or [128, 256], vocabulary, arguments.rounds
            )
    if arguments.command == "routers":
        return await routers.compare_routers(
            [arguments.router],
            arguments.policies,
            (*scheduler, "--disable-log-requests", "--api-server-count=1"),
            routers.worker_command(arguments.model, routers.SHAPE),
            routers.SHAPE,
            read_words(folder),
        )
    if arguments.command == "scaling":
        return await measure_scaling(folder, Load(), vocabulary, arguments.rounds)
    if arguments.command == "tiers":
        trial = Trial(ConversationShape(num_turns=arguments.turns), arguments.rounds, arguments.folder)
        return await measure_tiers(
            arguments.model, folder, _cost_of(folder).cache_bytes(1), vocabulary, trial
        )
    if arguments.command == "lora":
        return await measure_lora(arguments.model, folder, vocabulary, arguments.rounds)
    if arguments.command == "options":
        return await compare_options(arguments.url, vocabulary, arguments.rounds)
    if arguments.command == "disaggregation":
        return await compare_disaggregation(
            arguments.pair, arguments.mixed, Traffic(), vocabulary, arguments.rounds
        )
    if arguments.command == "failover":
        workers = dict.fromkeys(failover.WORKERS, (*TERCET, "worker", arguments.model))
        async with run_cluster(scheduler, workers) as cluster:
            return await failover.measure_failover(cluster, vocabulary, arguments.rounds)
    if arguments.command == "chaos":
        # Small steps mean that a fault finds prompts half done.
        async with _cell_to_strike(arguments.model, folder, ["--max-num-batched-tokens=32"]) as cell:
            load = chaos.Load(_SHAPE, freeze_seconds=8)
            return await chaos.run_chaos(*cell, load, arguments.faults, vocabulary, arguments.seed)
    if arguments.command == "soak":
        queue = [f"--max-queued-sequences={soak.MAX_QUEUED_SEQUENCES}"]
        async with _cell_to_strike(arguments.model, folder, [], queue) as cell:
            schedule = soak.Schedule(60 * arguments.minutes, arguments.fault_interval, arguments.warm_up)
            return await soak.run_soak(*cell, _SHAPE, schedule, vocabulary, arguments.seed)
    pool_tokens = arguments.kv_cache_tokens
    pool_bytes = _cost_of(folder).cache_bytes(pool_tokens)
    tercet = Path(sys.executable).with_name("tercet")
    command = [str(tercet), "serve", arguments.model, "--kv-cache-tokens", str(pool_tokens)]
    return await measure_startup(command, vocabulary, pool_tokens, pool_bytes)


async def _compare_fronts(
    arguments: argparse.Namespace, worker: Sequence[str], vocabulary: Sequence[int]
) -> Report:
    streams, *others = arguments.streams or [fronts.Crowd.streams]
    if arguments.fronts < 2 or others:
        raise BenchmarkError("--fronts must be 2 or more, and takes one number of --streams")
    own = (*TERCET, "scheduler", arguments.model)
    schedulers = {}
    if arguments.baseline:
        schedulers[fronts.BASELINE] = (*fronts.tercet_in(arguments.baseline), "scheduler", arguments.model)
    schedulers[fronts.WHOLE] = (*own, "--api-server-count=1")
    schedulers[fronts.APART] = (*own, f"--api-server-count={arguments.fronts}")
    crowd = fronts.Crowd(arguments.fronts, arguments.workers, streams)
    return await fronts.measure_fronts(schedulers, worker, crowd, vocabulary, arguments.rounds)


def _cost_of(folder: Path) -> ModelCost:
    try:
        return ModelCost.of(model_files.read_json(folder / "config.json"))
    except KeyError as error:
        raise BenchmarkError(
            f"the model's config.json has no {error}: it must be spelled as Llama's"
        ) from None


@asynccontextmanager
async def _cell_to_strike(
    model: str, folder: Path, of_workers: Sequence[str], of_scheduler: Sequence[str] = ()
) -> AsyncIterator[tuple[Cluster, Path]]:
    """Two fronts, a drafter, and a pair of workers with tiers. Also yields the root of their disks."""
    worker = (*TERCET, "worker", model, "--speculative=ngram", *of_workers)
    scheduler = (*TERCET, "scheduler", model, "--worker-wait-timeout=600", "--disable-log-requests")
    token_bytes = _cost_of(folder).cache_bytes(1)
    with tempfile.TemporaryDirectory() as root:
        async with run_cluster(
            (*scheduler, *front_faults.SCHEDULER_FLAGS, *of_scheduler),
            {
                role: (*worker, f"--role={role}", *tier_flags(Path(root, role), token_bytes))
                for role in ("prefill", "decode")
            },
            (*TERCET, "drafter", model, "--speculative=ngram"),
        ) as cluster:
            yield cluster, Path(root)


def main(argv: list[str]) -> None:
    arguments = build_parser().parse_args(argv)
    try:
        if arguments.command == "chart":
            print(summarize(arguments.figures, arguments.output).to_markdown())
            return
        if arguments.command == "checkpoint":
            tokenizer = model_files.fetch(ModelSource(model=arguments.model), weights=False)
            count = write_checkpoint(SHAPES[arguments.shapes], tokenizer, arguments.folder)
            print(f"Wrote {count:,} random weights to {arguments.folder}.")
            return
        report = gpu.measure_gpu(arguments) if arguments.command == "gpu" else uvloop.run(_run(arguments))
        report.publish(arguments.json)
    except (BenchmarkError, StartupError, OSError) as error:
        sys.exit(f"error: {error}")
