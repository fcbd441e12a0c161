"""A head that is trained in seconds, since it need only learn a few replies by heart."""

import torch
from transformers import AutoModelForCausalLM

from tercet_drafter.training.answers import Answer
from tercet_drafter.training.export import export_head
from tercet_drafter.training.initialization import initial_head
from tercet_drafter.training.trainer import Trainer
from tercet_runtime.eagle3 import hidden_layer_ids

_EPOCHS = 24


def memorizing_head(folder, target, choices):
    """`choices` are those of the model in `target`."""
    # A worker is starting meanwhile, and torch's threads spin while they wait for each other.
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        _train(folder, target, choices)
    finally:
        torch.set_num_threads(num_threads)
    return folder


def _train(folder, target, choices):
    layer_ids = hidden_layer_ids(target, None)
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32).requires_grad_(False)
    answers = [_answer(model, layer_ids, choice) for choice in choices]
    head = initial_head(target, answers, draft_vocab_size=512, seed=0)
    trainer = Trainer(head, answers, epochs=_EPOCHS, seed=0)
    for _ in range(trainer.num_steps):
        trainer.step()
    export_head(head, folder, layer_ids=layer_ids, context=model.config.max_position_embeddings)


def _answer(model, layer_ids, choice):
    token_ids = torch.tensor([*choice.prompt_token_ids, *choice.token_ids], dtype=torch.int32)
    output = model(token_ids[None, :-1], output_hidden_states=True)
    own = slice(-len(choice.token_ids), None)
    top = output.logits[0, own].topk(8)
    return Answer(
        token_ids=token_ids,
        hidden_states=torch.cat([output.hidden_states[layer][0] for layer in layer_ids], 1).half(),
        final_states=output.hidden_states[-1][0, own].half(),
        top_token_ids=top.indices.int(),
        top_logits=top.values,
    )
