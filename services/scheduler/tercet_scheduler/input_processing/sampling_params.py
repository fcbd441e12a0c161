"""Validates a request's sampling and stopping options, and fills in their defaults."""

import dataclasses
import math
import random
from dataclasses import dataclass
from typing import Literal

from tercet.v1 import inference_pb2 as pb
from tercet.v1 import worker_pb2
from tercet_scheduler import limits
from tercet_scheduler.engine.interface import ServedModel
from tercet_scheduler.errors import bad_field
from tercet_scheduler.input_processing.validation import check_range, check_size, check_token_ids
from tercet_scheduler.tenant_shares import ONLY_TENANT

_SEED_BITS = 53  # JSON clients read larger integers inexactly.
_MAX_BIAS = 100.0
_MIN_TEMPERATURE = 0.01  # As in vLLM: a lower one that is not 0 is raised to this.
# Workers compute in float32. Within these bounds a factor, and a logit scaled by it, is finite and not 0.
_MIN_FACTOR, _MAX_FACTOR = 1e-18, 1e18


@dataclass(frozen=True, kw_only=True)
class SamplingDefaults:
    """The values of the request's fields of the same names, when it leaves them unset."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = None
    skip_special_tokens: bool = True
    # No request can set these.
    suppress_tokens: frozenset[int] = frozenset()
    max_tokens_cap: int | None = None
    seeds: random.Random = dataclasses.field(default_factory=random.SystemRandom, compare=False)

    def draw_seed(self) -> int:
        return self.seeds.getrandbits(_SEED_BITS)

    def check(self) -> None:
        check_range("temperature", self.temperature, 0, 2)
        check_range("min_p", self.min_p, 0, 1)
        check_range("presence_penalty", self.presence_penalty, -2, 2)
        check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        if self.top_k < -1:
            raise bad_field("top_k", f"is {self.top_k}, but must be positive, or 0 or -1 for all tokens")
        if not 0 < self.top_p <= 1:
            raise bad_field("top_p", f"is {self.top_p}, but must be above 0 and at most 1")
        if not 0 < self.repetition_penalty < math.inf:
            raise bad_field(
                "repetition_penalty", f"is {self.repetition_penalty}, but must be finite and above 0"
            )


@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    n: int
    seed: int
    sampling: worker_pb2.SamplingParams  # All fields are set except `choice`.
    max_tokens: int  # Not yet capped by the context. 0 when only the prompt is wanted.
    stop: tuple[str, ...]
    stop_token_ids: frozenset[int]  # The request's own.
    eos_token_ids: frozenset[int]  # The model's.
    ignore_eos: bool
    include_stop: bool
    skip_special_tokens: bool
    priority: int
    cache_salt: str
    weight_version: str
    tenant: int = ONLY_TENANT
    is_urgent: bool = False  # This and the next are as in EngineRequest.
    client_salt: str = ""
    lora_name: str = ""

    def end_token_ids(self, *, constrained: bool) -> frozenset[int]:
        """The tokens that end a choice. With a grammar, `ignore_eos` is applied by its masks instead."""
        if self.ignore_eos and not constrained:
            return self.stop_token_ids
        return self.stop_token_ids | self.eos_token_ids


def _count_choices(request: pb.GenerateRequest) -> int:
    """Validate `n` and the number of prompts, and return `n`."""
    if not request.prompts:
        raise bad_field("prompts", "is empty, but a request needs at least 1")
    check_size("prompts", len(request.prompts), limits.MAX_PROMPTS, "entries")
    n = request.n if request.HasField("n") else 1
    check_range("n", n, 1, limits.MAX_N)
    return n


def has_seed(request: pb.GenerateRequest) -> bool:
    return request.HasField("seed") and request.seed != -1


def read_options(
    request: pb.GenerateRequest,
    defaults: SamplingDefaults,
    eos_token_ids: frozenset[int],
    model: ServedModel,
    *,
    seed: int | None = None,
) -> RequestOptions:
    """A request that has no seed gets `seed`, or else the next of the defaults' seeds."""
    n = _count_choices(request)
    check_size("request_id", len(request.request_id), limits.MAX_LABEL_CHARS, "characters")
    check_size("cache_salt", len(request.cache_salt), limits.MAX_LABEL_CHARS, "characters")
    check_size("weight_version", len(request.weight_version), limits.MAX_LABEL_CHARS, "characters")
    given = {field.name: value for field, value in request.ListFields() if field.name in vars(defaults)}
    values = SamplingDefaults(**vars(defaults) | given)
    values.check()

    if has_seed(request):
        seed = request.seed
    elif seed is None:
        seed = defaults.draw_seed()
    eos_token_ids = frozenset(each for each in eos_token_ids if each < model.vocab_size)
    max_tokens = _max_tokens(request, defaults, model.max_sequence_len)
    stop_token_ids = _stop_token_ids(request, eos_token_ids, model.vocab_size)
    bias = _logit_bias(request, defaults.suppress_tokens, model.vocab_size)
    listed_ids = _logprob_token_ids(request, max_tokens, model.vocab_size)
    sampling = worker_pb2.SamplingParams(
        seed=seed % 2**64,
        temperature=values.temperature and max(values.temperature, _MIN_TEMPERATURE),
        top_k=values.top_k if 0 < values.top_k < model.vocab_size else 0,
        top_p=max(values.top_p, _MIN_FACTOR),
        min_p=values.min_p and max(values.min_p, _MIN_FACTOR),
        presence_penalty=values.presence_penalty,
        frequency_penalty=values.frequency_penalty,
        repetition_penalty=min(max(values.repetition_penalty, _MIN_FACTOR), _MAX_FACTOR),
        bias_token_ids=bias.keys(),
        bias_values=bias.values(),
        min_tokens=request.min_tokens,
        stop_token_ids=sorted(stop_token_ids | eos_token_ids),
        logprobs=len(listed_ids) or num_alternatives(request, "logprobs", model),
        logprob_token_ids=listed_ids,
        prompt_logprobs=num_alternatives(request, "prompt_logprobs", model),
    )
    return RequestOptions(
        n=n,
        seed=seed,
        sampling=sampling,
        max_tokens=max_tokens,
        stop=_stop_strings(request),
        stop_token_ids=stop_token_ids,
        eos_token_ids=eos_token_ids,
        ignore_eos=request.ignore_eos,
        priority=request.priority,
        cache_salt=request.cache_salt,
        weight_version=request.weight_version,
        include_stop=request.include_stop_str_in_output,
        skip_special_tokens=values.skip_special_tokens,
    )


def num_alternatives(
    request: pb.GenerateRequest, field: Literal["logprobs", "prompt_logprobs"], model: ServedModel
) -> int | None:
    if not request.HasField(field):
        return None
    given = getattr(request, field)
    count = model.vocab_size if given == -1 else given
    if not 0 <= count <= model.max_logprobs:
        raise bad_field(field, f"is {given}, but must be from 0 to {model.max_logprobs} (--max-logprobs)")
    return count


def _logprob_token_ids(request: pb.GenerateRequest, max_tokens: int, vocab_size: int) -> list[int]:
    field, token_ids = "logprob_token_ids", request.logprob_token_ids
    if token_ids and not max_tokens:
        raise bad_field(field, "applies to output tokens, but max_tokens is 0")
    check_size(field, len(token_ids), limits.MAX_LOGPROB_TOKEN_IDS, "entries")
    check_token_ids(field, token_ids, vocab_size)
    return list(dict.fromkeys(token_ids))


def _max_tokens(request: pb.GenerateRequest, defaults: SamplingDefaults, context: int) -> int:
    if request.HasField("max_tokens"):
        max_tokens = min(request.max_tokens, defaults.max_tokens_cap or request.max_tokens)
        wants_prompt = request.echo or request.HasField("prompt_logprobs")
        check_range("max_tokens", max_tokens, 0 if wants_prompt else 1, context)
    else:
        max_tokens = defaults.max_tokens or context
    if not 0 <= request.min_tokens <= max_tokens:
        raise bad_field(
            "min_tokens", f"is {request.min_tokens}, but must be from 0 to max_tokens, {max_tokens}"
        )
    return max_tokens


def _stop_strings(request: pb.GenerateRequest) -> tuple[str, ...]:
    check_size("stop", len(request.stop), limits.MAX_STOP_STRINGS, "strings")
    for index, stop in enumerate(request.stop):
        field = f"stop[{index}]"
        if not stop:
            raise bad_field(field, "is empty, but a stop string needs at least 1 character")
        check_size(field, len(stop), limits.MAX_STOP_STRING_CHARS, "characters")
    return tuple(request.stop)


def _stop_token_ids(
    request: pb.GenerateRequest, eos_token_ids: frozenset[int], vocab_size: int
) -> frozenset[int]:
    limit = limits.MAX_STOP_TOKEN_IDS - len(eos_token_ids)
    check_size("stop_token_ids", len(request.stop_token_ids), limit, "entries")
    check_token_ids("stop_token_ids", request.stop_token_ids, vocab_size)
    return frozenset(request.stop_token_ids)


def _logit_bias(request: pb.GenerateRequest, suppressed: frozenset[int], vocab_size: int) -> dict[int, float]:
    """Suppressed tokens get the lowest bias. A mask would ban them too, but costs a message in every step."""
    check_size("logit_bias", len(request.logit_bias), limits.MAX_BIAS_ENTRIES - len(suppressed), "entries")
    check_token_ids("logit_bias", request.logit_bias, vocab_size)
    bias = {}
    for token_id, value in sorted(request.logit_bias.items()):
        if not math.isfinite(value):
            raise bad_field("logit_bias", f"is {value} for token {token_id}, but must be finite")
        bias[token_id] = min(max(value, -_MAX_BIAS), _MAX_BIAS)
    return bias | {token_id: -_MAX_BIAS for token_id in suppressed if token_id < vocab_size}
