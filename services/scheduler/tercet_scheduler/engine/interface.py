"""The boundary between a frontend and the engine.

Requests, outputs and errors are plain data, which link/ carries to and from a front in another process.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tercet.v1 import worker_pb2
from tercet_common.pooling.config import PoolingConfig
from tercet_common.protocol import DEFAULT_MAX_LOGPROBS
from tercet_scheduler.core.inputs import InputSpan
from tercet_scheduler.core.inputs.images import Tower
from tercet_scheduler.core.phase import Phase
from tercet_scheduler.errors import RequestError
from tercet_scheduler.structured_output.spec import Grammar
from tercet_scheduler.structured_output.token_rules import TokenRules
from tercet_scheduler.tenant_shares import ONLY_TENANT


class LoraLimits(NamedTuple):
    """The adapters that the workers have room for."""

    max_rank: int
    targets: Mapping[str, tuple[int, int]]  # The input and output size of each layer that LoRA may change.


@dataclass(frozen=True)
class ServedModel:
    """The model that the workers run."""

    architecture: str
    vocab_size: int  # The width of the logits. The tokenizer may have fewer tokens.
    max_model_len: int
    kv_cache_tokens: int
    lora_limits: LoraLimits | None = None
    input_kinds: tuple[str, ...] = ("token_ids",)
    head_kind: str = "sample"
    pooling: PoolingConfig | None = None  # For the head "pool".
    tower: Tower | None = None
    takes_new_weights: bool = False
    max_logprobs: int = DEFAULT_MAX_LOGPROBS

    @property
    def task(self) -> str:
        return self.pooling.task if self.pooling else "generate"

    @property
    def max_sequence_len(self) -> int:
        """The most tokens in a prompt and its output together."""
        return min(self.max_model_len, self.kv_cache_tokens)


@dataclass(frozen=True, kw_only=True)
class EngineRequest:
    """One choice to generate. The frontend has checked that it has a prompt and fits the served model."""

    request_id: int  # Chosen by the frontend, and never reused.
    prompt_token_ids: Sequence[int]
    max_tokens: int  # Includes the resumed tokens, and is at least 1 more unless `check_only` is set.
    sampling: worker_pb2.SamplingParams
    spans: Sequence[InputSpan] = ()  # The parts of the prompt that are not token ids, in order.
    head_kind: str = "sample"  # The request is refused unless it is the model's.
    head_params: bytes = b""  # For a head that gives a value instead of tokens. `max_tokens` is then 0.
    stop_token_ids: frozenset[int] = frozenset()
    grammar: Grammar | None = None
    rules: TokenRules | None = None  # Further masks, with or without a grammar.
    ignore_eos: bool = False  # The grammar then allows an end token only when nothing else fits.
    resumed_token_ids: Sequence[int] = ()  # Output that the client already has. It is not sent again.
    resumed_field: str = ""  # Named in the error if the grammar forbids a resumed token.
    weight_version: str = ""  # If set, the request is refused unless it would run on these weights.
    check_only: bool = False  # The choice has ended: validate its grammar and resumed tokens, and stop.
    lora_name: str = ""
    priority: int = 0
    tenant: int = ONLY_TENANT
    is_urgent: bool = False  # It waits in a lane of its own, apart from its tenant's other requests.
    cache_salt: str = ""
    client_salt: str = ""  # The part of it that the client sent, which is all that a router can know.
    traceparent: str = ""


class Score(NamedTuple):
    """A token's logprob, with the likeliest tokens at its position."""

    logprob: float
    rank: int
    top_token_ids: Sequence[int]
    top_logprobs: Sequence[float]


@dataclass(slots=True)
class TokenOutput:
    """The tokens that one step or several have added to a request."""

    request_id: int
    token_ids: Sequence[int]  # Never empty, unless there is a `value`.
    scores: Sequence[Score]  # One for each token, if the request asked for logprobs.
    prompt_scores: Sequence[Score]  # Sent with the first token, if asked for. Position 0 has none.
    num_cached_tokens: int
    finished: bool  # The last token is a stop token, or the last that `max_tokens` allows.
    value: bytes | None = None  # The only output of a head that gives no tokens.


class PhaseChange(NamedTuple):
    request_id: int
    phase: Phase
    worker: str  # Empty if the phase is on no worker.
    at: float | None = None  # By the receiver's `time.monotonic`, unless it has only just happened.


class Preemption(NamedTuple):
    request_id: int


class Failure(NamedTuple):
    request_id: int
    error: RequestError


type EngineOutput = TokenOutput | PhaseChange | Preemption | Failure
type OnOutput = Callable[[EngineOutput], None]


class UpdateResult(NamedTuple):
    """An UpdateWeightsFromDiskResponse."""

    weight_version: str
    num_paused_requests: int
    load_seconds: float
    wait_seconds: float


class EngineClient(Protocol):
    """What a frontend can ask of the engine."""

    def connect(self, on_output: OnOutput) -> None:
        """Send all outputs to `on_output`, in order. It must not raise, and may call `abort` on tokens."""

    def served_model(self) -> ServedModel:
        """Describe the model. Raises a RequestError until the first worker has joined."""

    async def add_requests(self, requests: Sequence[EngineRequest]) -> str:
        """Compile the requests' grammars, then queue all of them. If this raises, none is queued.

        Returns the version of the weights that all of them run on, after any wait for an update's switch.
        A request that no worker can take waits a bounded time, and then gets a Failure.
        """

    def abort(self, request_id: int) -> None:
        """Stop a request and free its blocks. Does nothing if it has ended."""

    async def update_weights(self, path: str, label: str, *, aborts_requests: bool) -> UpdateResult:
        """Move every worker to the weights in a folder. If this raises or is cancelled, none has moved."""

    async def pause(self, *, aborts_requests: bool) -> None:
        """Refuse new requests until `resume`, and return once the open ones have ended."""

    async def resume(self) -> None: ...

    async def reset_prefix_cache(self) -> None:
        """Keep later requests from reading anything that was cached for earlier ones."""
