"""A Tercet cell beside other ways to embed the same texts, all in float32."""

import base64
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import numpy as np
from tokenizers import Tokenizer

from benchmarks.errors import BenchmarkError
from benchmarks.report import Report, format_rates, summarize_rates

type Embed = Callable[[Sequence[str]], np.ndarray]

REFERENCE = "sentence-transformers"
TOLERANCE = 1e-4  # For each number of Tercet's vectors.
MIN_COSINE = 0.999  # For a peer's. llama.cpp takes GELU from a table of 16-bit numbers.

_BATCH_SIZES = (4, 8, 32)
_PAUSE_SECONDS = 0.3  # Threads spin for a while after their work, which would slow the next contender.
_MAX_TOKENS = 250
# Of a log-normal distribution: most texts are sentences or short paragraphs, and a few fill the model.
_LOG_MEAN_TOKENS, _LOG_DEVIATION = 4.1, 0.8


def mixed_texts(tokenizer: Tokenizer, count: int) -> list[str]:
    """Passages of English, in no order of length. They are the same in every run."""
    words, draws = Path(__file__).with_name("opticks.txt").read_text("utf-8").split(), random.Random(0)
    texts = []
    for _ in range(count):
        length = min(_MAX_TOKENS, 1 + int(draws.lognormvariate(_LOG_MEAN_TOKENS, _LOG_DEVIATION)))
        start = draws.randrange(len(words) - length)
        passage = " ".join(words[start : start + length])
        texts.append(passage[: tokenizer.encode(passage, add_special_tokens=False).offsets[length - 1][1]])
    return texts


def over_http(url: str) -> Embed:
    """Sends the whole list in one request, and asks for base64 as the openai package does."""

    def embed(texts: Sequence[str]) -> np.ndarray:
        body = {"input": texts, "encoding_format": "base64"}
        try:
            reply = httpx.post(f"{url}/v1/embeddings", json=body, timeout=600, trust_env=False, verify=verify)
        except httpx.HTTPError as error:
            raise BenchmarkError(f"a request to {url} failed: {error}") from error
        if reply.is_error:
            raise BenchmarkError(f"{url} answered {reply.status_code}: {reply.text[:300]}")
        items = sorted(reply.json()["data"], key=lambda item: item["index"])
        return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])

    verify = httpx.create_ssl_context()  # Made once, since that takes as long as a short request.
    return embed


def with_sentence_transformers(folder: Path) -> Callable[[Sequence[str], int], np.ndarray]:
    """It sorts the texts by length itself."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    return lambda texts, size: np.asarray(model.encode(list(texts), batch_size=size, show_progress_bar=False))


def with_onnx_runtime(file: Path, tokenizer: Tokenizer) -> Callable[[Sequence[str], int], np.ndarray]:
    """Runs an exported encoder on batches that are sorted by length, and takes the normalized mean."""
    try:
        import onnxruntime
    except ImportError:
        raise BenchmarkError("--onnx needs the package onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))  # By default it may count a whole host's.
    session = onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])

    def embed(texts: Sequence[str], size: int) -> np.ndarray:
        encoded = [each.ids for each in tokenizer.encode_batch_fast(list(texts))]
        lengths = np.array([len(each) for each in encoded])
        order, sums = np.argsort(lengths), []
        for batch in np.split(order, range(size, len(order), size)):
            mask = np.arange(lengths[batch].max()) < lengths[batch, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate([encoded[index] for index in batch])
            inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}
            sums.append((mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])[:, 0])
        return _normalized(np.concatenate(sums)[np.argsort(order)])

    return embed


def measure_embeddings(
    folder: Path, urls: Mapping[str, str], onnx_file: Path | None, num_texts: int, rounds: int
) -> Report:
    """`urls` is by server name, with Tercet first. Each library gets the batch size that suits it best."""
    if num_texts < 1:
        raise BenchmarkError("--texts must be at least 1")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    texts = mixed_texts(tokenizer, num_texts)
    libraries = {REFERENCE: with_sentence_transformers(folder)}
    if onnx_file:
        libraries["ONNX Runtime"] = with_onnx_runtime(onnx_file, tokenizer)
    contenders = {name: over_http(url) for name, url in urls.items()}
    for name, embed in libraries.items():
        embed(texts[:8], 8)
        size = min(_BATCH_SIZES, key=lambda each: _timed(partial(_in_batches, embed, each), texts)[0])
        contenders[f"{name}, batches of {size}"] = partial(_in_batches, embed, size)
    reference = next(name for name in contenders if name.startswith(REFERENCE))
    return compare(
        contenders, reference, texts, [len(each) for each in tokenizer.encode_batch(texts)], rounds
    )


def compare(
    contenders: Mapping[str, Embed], reference: str, texts: Sequence[str], lengths: Sequence[int], rounds: int
) -> Report:
    """The first contender is Tercet. They take turns, so that a change in the machine's speed affects all."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    vectors = {}
    for embed in contenders.values():
        embed(texts[:8])
    for _ in range(rounds):
        for name, embed in contenders.items():
            seconds, vectors[name] = _timed(embed, texts)
            rates[name].append(len(texts) / seconds)
    ours, *peers = contenders
    ratio = median(rates[ours]) / max(median(rates[name]) for name in peers)
    errors = {name: float(np.abs(each - vectors[reference]).max()) for name, each in vectors.items()}
    unit = _normalized(vectors[reference])
    cosines = {name: float((_normalized(each) * unit).sum(axis=1).min()) for name, each in vectors.items()}
    failures = [
        f"the vectors of {name} are not {reference}'s" for name in peers if not cosines[name] >= MIN_COSINE
    ]
    if not errors[ours] <= TOLERANCE:
        failures.append(f"the vectors of {ours} are not within {TOLERANCE} of {reference}'s")
    return Report(
        caption=f"The median of {rounds} rounds, with the slowest and the fastest, on {len(texts)} texts of "
        f"{min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all. "
        f"{ours} is {ratio:.2f}× the best peer.",
        header=["Engine", "Texts per second", "Largest difference", "Least cosine"],
        rows=[
            [name, format_rates(each), f"{errors[name]:.1e}", f"{cosines[name]:.6f}"]
            for name, each in rates.items()
        ],
        figures={
            "texts_per_second": {name: summarize_rates(each) for name, each in rates.items()},
            "ratio_to_best_peer": ratio,
            "largest_difference": errors,
            "least_cosine": cosines,
            "tokens": sum(lengths),
        },
        failures=failures,
    )


def _in_batches(
    embed: Callable[[Sequence[str], int], np.ndarray], size: int, texts: Sequence[str]
) -> np.ndarray:
    return embed(texts, size)


def _timed(embed: Embed, texts: Sequence[str]) -> tuple[float, np.ndarray]:
    time.sleep(_PAUSE_SECONDS)
    started = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - started, vectors


def _normalized(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
