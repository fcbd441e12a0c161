"""Trains a small model by policy gradient to answer with digits, while Tercet makes the rollouts.

    export TERCET_ADMIN_KEY=secret
    tercet serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --weights-dir ./checkpoints
    python examples/policy_gradient.py ./checkpoints

It needs torch and transformers, which a worker's install has. docs/reinforcement-learning.md has the rest.
"""

import argparse
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

import tercet
from tercet.v1.inference_pb2 import Choice

PROMPT = "The answer is"
NUM_ROLLOUTS = 16
ROLLOUT_TOKENS = 4
LEARNING_RATE = 5e-5
# Plain sampling, whatever the model's generation_config.json says, so that logprobs are the policy's own.
SAMPLING: dict[str, Any] = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}


class Step(NamedTuple):
    rollouts: list[str]
    mean_reward: float
    logprob_gap: float  # The largest difference between the sampler's logprob of a token and the trainer's.


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(1, len(text))


def train(client: tercet.Client, model_name: str, checkpoints: Path, num_steps: int) -> Iterator[Step]:
    model: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    for number in range(num_steps):
        version = publish(client, model, checkpoints, number)
        rollouts = client.generate(
            PROMPT,
            n=NUM_ROLLOUTS,
            max_tokens=ROLLOUT_TOKENS,
            ignore_eos=True,
            seed=number,
            logprobs=0,
            weight_version=version,  # So that no rollout can be of other weights than the trainer's.
            **SAMPLING,
        ).choices
        rewards = torch.tensor([reward(each.text) for each in rollouts])
        logprobs = score(model, rollouts)
        advantages = rewards - rewards.mean()
        (-advantages * logprobs.sum(dim=1)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

        sampled = torch.tensor([[token.logprob for token in each.logprobs] for each in rollouts])
        gap = (sampled - logprobs).abs().max().item()
        yield Step([each.text for each in rollouts], rewards.mean().item(), gap)
    publish(client, model, checkpoints, num_steps)


def publish(client: tercet.Client, model: Any, checkpoints: Path, number: int) -> str:
    """Move the cell to the model's weights, and return their version."""
    model.save_pretrained(checkpoints / f"step-{number}")
    version = client.update_weights_from_disk(f"step-{number}", weight_version=number).weight_version
    # Until now, a worker that restarted would have needed the one before.
    shutil.rmtree(checkpoints / f"step-{number - 1}", ignore_errors=True)
    return version


def score(model: Any, rollouts: Sequence[Choice]) -> torch.Tensor:
    """Return the trainer's logprob of each sampled token: [rollouts, tokens]."""
    token_ids = torch.tensor([[*each.prompt_token_ids, *each.token_ids] for each in rollouts])
    logits = model(token_ids[:, :-1], logits_to_keep=ROLLOUT_TOKENS, use_cache=False).logits
    return torch.log_softmax(logits, dim=-1).gather(-1, token_ids[:, -ROLLOUT_TOKENS:, None])[..., 0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a model to answer with digits.")
    parser.add_argument("checkpoints", type=Path, help="the cell's --weights-dir")
    parser.add_argument("--address", default="127.0.0.1:50051", help="the cell's, for gRPC")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the cell's")
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    with tercet.Client(arguments.address, api_key=os.environ.get("TERCET_ADMIN_KEY")) as client:
        for number, step in enumerate(train(client, arguments.model, arguments.checkpoints, arguments.steps)):
            figures = f"reward {step.mean_reward:.2f}, logprobs within {step.logprob_gap:.0e}"
            print(f"step {number}: {figures}, such as {PROMPT + step.rollouts[0]!r}")


if __name__ == "__main__":
    main()
