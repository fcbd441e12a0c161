"""`LLM`: vLLM's offline interface, on a private cell."""

import random
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tercet import _pooling_jobs, outputs
from tercet._clients import Client
from tercet._engine_args import EngineArgs
from tercet._errors import TercetError
from tercet._generation_jobs import Generation
from tercet._jobs import Job, ProgressBar, run_jobs
from tercet._options import JsonObject
from tercet.inputs import PromptType, content_of, list_prompts
from tercet.lora.request import LoRARequest
from tercet.pooling_params import PoolingParams
from tercet.private_cell import PrivateCell
from tercet.sampling_params import SamplingParams

type OneOrEach[T] = T | Sequence[T] | None  # One for all the prompts, or one for each.

_SEED_BITS = 53  # As the cell's own seeds have.
_TOKENIZATION_KEYS = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")
# Keywords of vLLM's calls that are settings of the whole cell here, and the values that ask for nothing.
_CELL_SETTINGS = {"chat_template": None, "chat_template_content_format": "auto", "mm_processor_kwargs": None}
_MISSING_METHODS = {
    "get_tokenizer": "use `llm.connect().tokenize`, or transformers' AutoTokenizer",
    "encode": "use `embed`, `classify` or `score`",
    "beam_search": "sample several continuations with `n`",
    **dict.fromkeys(("enqueue", "enqueue_chat", "wait_for_completion"), "call from several threads"),
    **dict.fromkeys(("sleep", "wake_up"), "`close` frees the devices"),
    **dict.fromkeys(("llm_engine", "collective_rpc", "apply_model"), "the model is in another process"),
}


class LLM:
    """Runs a model for this process alone. Threads may share it.

    Its cell ends at `close`, at the end of a `with` block, when it is collected, and when the process ends.
    """

    _start_cell: Callable[[Mapping[str, Any]], PrivateCell] = PrivateCell

    def __init__(self, model: str | Path, *, seed: int | str | None = 0, **flags: Any) -> None:
        """`flags` are those of `tercet serve`. Each prompt that has no seed gets the next that `seed` gives.

        Raises ValueError for a bad flag, and CellError if the cell cannot start.
        """
        self._seeds = random.Random(int(seed or 0))
        self._adapter_names: dict[tuple[str, int, Path], str] = {}
        if flags.get("enable_lora") and flags.get("lora_dir") is None:
            flags["lora_dir"] = "/"  # The only client is this process, which can read the same files.
        self._cell = type(self)._start_cell({"model": model} | flags)
        with self.connect() as client:
            self._model = client.model_info()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    if not TYPE_CHECKING:  # Or a type checker would allow every name.

        def __getattr__(self, name: str) -> Any:
            advice = (
                f"is not supported; {_MISSING_METHODS[name]}"
                if name in _MISSING_METHODS
                else "does not exist"
            )
            raise AttributeError(f"LLM.{name} {advice}")

    def close(self) -> None:
        """Ends the cell, and returns once its devices are free."""
        self._cell.close()

    def connect(self) -> Client:
        """Returns a new client of the cell, for streams and whatever else `LLM` has no method for."""
        return self._cell.connect()

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns what the checkpoint's generation_config.json sets, over the defaults of SamplingParams."""
        return SamplingParams(**{field.name: value for field, value in self._model.defaults.ListFields()})

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: OneOrEach[SamplingParams] = None,
        *,
        use_tqdm: ProgressBar = True,
        lora_request: OneOrEach[LoRARequest] = None,
        priority: OneOrEach[int] = None,
        tokenization_kwargs: JsonObject | None = None,
        **settings: Any,
    ) -> list[outputs.RequestOutput]:
        """Continues each prompt, and returns the results in order."""
        _refuse_settings(settings)
        items = list_prompts(prompts)
        work = self._generations(len(items), sampling_params, lora_request, priority, tokenization_kwargs)
        jobs = [Job(range(i, i + 1), partial(work[i].complete, item)) for i, item in enumerate(items)]
        return run_jobs(self._cell, jobs, use_tqdm)

    def chat(
        self,
        messages: Sequence[JsonObject] | Sequence[Sequence[JsonObject]],
        sampling_params: OneOrEach[SamplingParams] = None,
        use_tqdm: ProgressBar = True,
        lora_request: OneOrEach[LoRARequest] = None,
        priority: OneOrEach[int] = None,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[JsonObject] | None = None,
        chat_template_kwargs: JsonObject | None = None,
        tokenization_kwargs: JsonObject | None = None,
        **settings: Any,
    ) -> list[outputs.RequestOutput]:
        """Answers a conversation, or each in a list. Thinking and tool calls stay in the text."""
        _refuse_settings(settings)
        chats: Sequence[Any] = [messages] if messages and isinstance(messages[0], Mapping) else messages
        template = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        work = self._generations(len(chats), sampling_params, lora_request, priority, tokenization_kwargs)
        jobs = [Job(range(i, i + 1), partial(work[i].chat, chat, template)) for i, chat in enumerate(chats)]
        return run_jobs(self._cell, jobs, use_tqdm)

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: ProgressBar = True,
        pooling_params: OneOrEach[PoolingParams] = None,
        lora_request: OneOrEach[LoRARequest] = None,
        tokenization_kwargs: JsonObject | None = None,
    ) -> list[outputs.EmbeddingRequestOutput]:
        """Returns a vector for each prompt."""
        inputs, options = self._pooled_prompts(prompts, pooling_params, lora_request, tokenization_kwargs)
        return run_jobs(self._cell, _pooling_jobs.make_jobs(_pooling_jobs.embed, inputs, options), use_tqdm)

    def classify(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: ProgressBar = True,
        pooling_params: OneOrEach[PoolingParams] = None,
        lora_request: OneOrEach[LoRARequest] = None,
        tokenization_kwargs: JsonObject | None = None,
    ) -> list[outputs.ClassificationRequestOutput]:
        """Returns each prompt's score for each of the model's labels."""
        inputs, options = self._pooled_prompts(prompts, pooling_params, lora_request, tokenization_kwargs)
        return run_jobs(
            self._cell, _pooling_jobs.make_jobs(_pooling_jobs.classify, inputs, options), use_tqdm
        )

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        use_tqdm: ProgressBar = True,
        pooling_params: PoolingParams | None = None,
        lora_request: OneOrEach[LoRARequest] = None,
        tokenization_kwargs: JsonObject | None = None,
        **settings: Any,
    ) -> list[outputs.ScoringRequestOutput]:
        """Scores each document of `data_2` against the one query of `data_1`, or against its own."""
        _refuse_settings(settings)
        queries, documents = (
            [each] if isinstance(each, str | Mapping) else list(each) for each in (data_1, data_2)
        )
        queries = _for_each(
            "data_1", queries * len(documents) if len(queries) == 1 else queries, len(documents)
        )
        pairs = [_pooling_jobs.Pair(each) for each in zip(queries, documents, strict=True)]
        options = self._pooling_options(len(pairs), pooling_params, lora_request, tokenization_kwargs)
        return run_jobs(self._cell, _pooling_jobs.make_jobs(_pooling_jobs.score, pairs, options), use_tqdm)

    def _generations(
        self, count: int, params: Any, lora_request: Any, priority: Any, tokenization: JsonObject | None
    ) -> list[Generation]:
        all_params = _for_each("sampling_params", params, count)
        adapters = _for_each("lora_request", lora_request, count)
        priorities = _for_each("priority", priority, count)
        common, default = _tokenization_options(tokenization), self.get_default_sampling_params()
        names, context, generations = self._load(adapters), self._model.max_model_len, []
        for given, adapter, urgency in zip(all_params, adapters, priorities, strict=True):
            own = given or default
            options = own.to_options() | common | {"model": names.get(adapter)}
            # The cell refuses a limit that is past the context, where vLLM stops at the context's end.
            if own.max_tokens is None or (isinstance(own.max_tokens, int) and own.max_tokens > context):
                options["max_tokens"] = context
            if own.seed in (None, -1):
                options["seed"] = self._seeds.getrandbits(_SEED_BITS)
            if urgency is not None:
                options["priority"] = urgency
            generations.append(Generation(options, adapter, has_text=own.detokenize is not False))
        return generations

    def _pooled_prompts(self, prompts: Any, *shared: Any) -> tuple[list[Any], list[dict[str, Any]]]:
        items = list_prompts(prompts)
        options = self._pooling_options(len(items), *shared)
        salted = [
            own | {"cache_salt": item.get("cache_salt")} for own, item in zip(options, items, strict=True)
        ]
        return [content_of(item) for item in items], salted

    def _pooling_options(
        self, count: int, params: Any, lora_request: Any, tokenization: JsonObject | None
    ) -> list[dict[str, Any]]:
        adapters = _for_each("lora_request", lora_request, count)
        common, names = _tokenization_options(tokenization), self._load(adapters)
        return [
            vars(own or PoolingParams()) | common | {"model": names.get(adapter)}
            for own, adapter in zip(_for_each("pooling_params", params, count), adapters, strict=True)
        ]

    def _load(self, adapters: Sequence[LoRARequest | None]) -> dict[LoRARequest | None, str]:
        """Loads those that the cell lacks, and returns the name that it has for each."""
        names: dict[LoRARequest | None, str] = {}
        for adapter in filter(None, dict.fromkeys(adapters)):
            folder = Path(adapter.lora_path).expanduser().resolve()
            key = adapter.lora_name, adapter.lora_int_id, folder
            name = self._adapter_names.get(key) or f"{adapter.lora_name}-{secrets.token_hex(4)}"
            if key not in self._adapter_names or adapter.load_inplace:
                self._load_adapter(name, folder)
            names[adapter] = self._adapter_names[key] = name
        return names

    def _load_adapter(self, name: str, folder: Path) -> None:
        with self.connect() as client:
            try:
                client.load_lora_adapter(name, str(folder), load_inplace=True)
            except TercetError as error:
                needs = "lora_request needs an adapter's folder, and LLM(..., enable_lora=True)"
                raise ValueError(f"{needs}: {error.message}") from None


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} items, but must have one for each of the {count} inputs")
    return list(value)


def _tokenization_options(given: JsonObject | None) -> dict[str, Any]:
    for key in given or ():
        if key not in _TOKENIZATION_KEYS:
            raise ValueError(
                f"tokenization_kwargs.{key} is not supported; use {', '.join(_TOKENIZATION_KEYS)}"
            )
    return dict(given or {})


def _refuse_settings(settings: JsonObject) -> None:
    for name, value in settings.items():
        if name not in _CELL_SETTINGS:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value and value != _CELL_SETTINGS[name]:
            raise ValueError(f"{name} is not supported in a call; give it to LLM(...)")
