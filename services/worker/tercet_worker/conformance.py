"""Checks a platform through a worker's own programs: a tiny model, from plans to tokens and logprobs."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence

import numpy as np

from tercet.v1 import worker_pb2
from tercet_common.protocol import DEFAULT_MAX_LOGPROBS, PROTOCOL_VERSION
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_platform import Platform
from tercet_runtime.conformance.model import TinyLlama
from tercet_runtime.conformance.pool import lengths_for
from tercet_runtime.conformance.tolerances import Array, require, require_close
from tercet_worker.replica import Replica

_BUDGET = 32  # Tokens in a step. On an accelerator that makes two buckets.
_NUM_OUTPUTS = 8
_TOP_K = 4


def check_worker(platform: Platform) -> None:
    """Check the logprobs of every prompt and output token, and that the sampler chose by them."""
    lengths, rng = lengths_for(platform.block_size), np.random.default_rng(0)
    llama = TinyLlama(platform, max(lengths) + _NUM_OUTPUTS)
    settings = WorkerSettings(
        source=ModelSource(model="tiny"),
        max_num_seqs=len(lengths),
        max_num_batched_tokens=_BUDGET,
        gpu_memory_utilization=1,  # Other processes may have filled the default share of the host.
    )
    replica = Replica(llama.model, platform, settings, weights_fingerprint="", tokenizer_fingerprint="")
    # The last and shortest samples at random. Once it has ended, steps use the greedy program.
    sequences = [
        _new_sequence(
            index, rng.integers(llama.model.vocab_size, size=length), is_greedy=length > lengths[-1]
        )
        for index, length in enumerate(lengths)
    ]
    results = asyncio.run(_run(replica, _plans(sequences, replica.info())))
    require(not any(result.failed_rows for result in results), "a row's logits are not finite")
    for sequence in sequences:
        _check_sequence(llama, sequence, results)


def _new_sequence(index: int, prompt: Array, *, is_greedy: bool) -> worker_pb2.NewSequence:
    sampling = worker_pb2.SamplingParams(
        temperature=0 if is_greedy else 2,
        top_k=_TOP_K,
        top_p=1,
        repetition_penalty=1,
        logprobs=DEFAULT_MAX_LOGPROBS,
        prompt_logprobs=DEFAULT_MAX_LOGPROBS,
    )
    return worker_pb2.NewSequence(
        sequence_id=index, token_ids=prompt.tolist(), num_prompt_tokens=len(prompt), sampling=sampling
    )


def _plans(
    sequences: Sequence[worker_pb2.NewSequence], info: worker_pb2.WorkerInfo
) -> Iterator[worker_pb2.Plan]:
    """Plan the shortest prompts first, so that they decode beside the others' chunks."""
    free = np.random.default_rng(0).permutation(info.block_pools[0].num_blocks).tolist()
    block_size, step_id = info.cache_groups[0].block_size_tokens, 0
    computed = [0] * len(sequences)
    while True:
        plan, blocks = worker_pb2.Plan(step_id=(step_id := step_id + 1)), worker_pb2.NewBlocks()
        for new in reversed(sequences):
            done = computed[new.sequence_id]
            count = min(max(new.num_prompt_tokens - done, 1), _BUDGET - sum(plan.num_tokens))
            if count and done < new.num_prompt_tokens + _NUM_OUTPUTS - 1:
                plan.added.extend([] if done else [new])
                plan.sequence_ids.append(new.sequence_id)
                plan.num_tokens.append(count)
                blocks.counts.append(-done // block_size - -(done + count) // block_size)
                blocks.block_ids.extend(free.pop() for _ in range(blocks.counts[-1]))
                computed[new.sequence_id] += count
        if not plan.sequence_ids:
            return
        plan.new_blocks.append(blocks)
        yield plan


async def _run(replica: Replica, plans: Iterator[worker_pb2.Plan]) -> list[worker_pb2.Result]:
    """Be the scheduler's end of a step stream, with as many steps in flight as the worker allows."""
    results: list[worker_pb2.Result] = []
    room = asyncio.Semaphore(replica.info().max_steps_in_flight)

    async def requests() -> AsyncIterator[worker_pb2.StepRequest]:
        for plan in plans:
            await room.acquire()
            yield worker_pb2.StepRequest(plan=plan)

    async def receive(response: worker_pb2.StepResponse) -> None:
        if response.HasField("result"):
            results.append(response.result)
            room.release()

    hello = worker_pb2.Hello(protocol_version=PROTOCOL_VERSION, worker_host="127.0.0.1")
    await replica.new_stream(hello).run(requests(), receive)
    return results


def _check_sequence(
    llama: TinyLlama, new: worker_pb2.NewSequence, results: Sequence[worker_pb2.Result]
) -> None:
    outputs: list[int] = []
    scores = worker_pb2.Logprobs()  # Of every token but the first.
    for result in results:
        owners = np.repeat(result.sequence_ids, result.num_sampled)
        outputs += np.array(result.token_ids)[owners == new.sequence_id].tolist()
        for entry in (*result.prompt_logprobs, *result.logprobs):
            if entry.sequence_id == new.sequence_id:
                scores.MergeFrom(entry)
    tokens, what = np.array([*new.token_ids, *outputs]), f"a prompt of {new.num_prompt_tokens} tokens"
    counts = len(outputs), len(scores.logprobs)
    require(counts == (_NUM_OUTPUTS, len(tokens) - 1), f"{what} has {counts} output tokens and logprobs")

    exact = llama.exact_logits(tokens[:-1])
    ids = np.column_stack([tokens[1:], np.reshape(scores.top_token_ids, (len(exact), -1))])
    logprobs = np.column_stack([scores.logprobs, np.reshape(scores.top_logprobs, (len(exact), -1))])
    logits = logprobs + np.logaddexp.reduce(exact, axis=1, keepdims=True)
    require_close(
        f"the worker's output for {what}", logits, np.take_along_axis(exact, ids, 1), llama.tolerance
    )
    best = np.sort(exact)[:, : -DEFAULT_MAX_LOGPROBS - 1 : -1]
    require_close(f"the choice of alternatives for {what}", logits[:, 1:], best, llama.tolerance)
    worst_rank = max(scores.ranks[-_NUM_OUTPUTS:])
    is_as_asked = 1 < worst_rank <= _TOP_K if new.sampling.temperature else worst_rank == 1
    require(is_as_asked, f"the tokens sampled for {what} have the ranks {scores.ranks[-_NUM_OUTPUTS:]}")
