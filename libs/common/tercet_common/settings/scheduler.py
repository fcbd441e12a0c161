"""The scheduler's settings."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from tercet_common import flag_types as types
from tercet_common.dataclass_flags import REQUIRED, list_setting, setting, switch
from tercet_common.inputs import media_flags
from tercet_common.settings.role import RoleSettings
from tercet_common.text.content_format import ALLOWED_FORMATS
from tercet_common.text.parser_names import REASONING_PARSERS, TOOL_CALL_PARSERS


@dataclass(frozen=True, kw_only=True)
class LoraModule:
    """One item of --lora-modules."""

    name: str
    path: str  # A folder, or a name on the hub.
    base_model_name: str | None = None  # What /v1/models gives as its parent.

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text.lstrip().startswith("{"):
            name, _, path = text.partition("=")
            if not (name and path):
                raise ValueError(f"must be NAME=PATH, or a JSON object with a name and a path, not {text!r}")
            return cls(name=name, path=path)
        items = types.parse_json(text, dict, "a JSON object").items()
        given = {key: value for key, value in items if value not in (None, False)}
        if unknown := sorted(given.keys() - cls.__annotations__.keys()):
            raise ValueError(f"has {', '.join(map(repr, unknown))}, which this version does not support")
        is_all_text = all(value and isinstance(value, str) for value in given.values())
        if not (is_all_text and {"name", "path"} <= given.keys()):
            raise ValueError(f"must have a name and a path, with text for every value, not {text!r}")
        return cls(**given)

    def __str__(self) -> str:
        """The inverse of `parse`."""
        return json.dumps(asdict(self))


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings(RoleSettings):
    # Listening and stopping
    port: int = setting(8000, types.port, "for HTTP; 0 lets the system choose")
    grpc_port: int = setting(50051, types.port, "for gRPC; 0 lets the system choose")
    grpc_socket: str | None = setting(
        None, types.text("PATH"), "a Unix socket for gRPC too, without TLS", role_only=True
    )
    root_path: str | None = setting(None, types.url_prefix, "HTTP routes answer under this prefix too")
    max_connection_age: float = setting(
        300.0, types.seconds, "a client then reconnects, and so finds new cells; 0 is never"
    )
    shutdown_delay: float = setting(
        0.0, types.seconds, "how long it keeps taking requests after SIGTERM, while a load balancer notices"
    )
    shutdown_timeout: float = setting(30.0, types.seconds, "how long open requests get after SIGTERM")

    # Access
    api_key: tuple[str, ...] = list_setting(
        (),
        types.key,
        "a client needs one of these; prefer the variable, since other users can read a command line",
        secret=True,
        fallback_variable="VLLM_API_KEY",  # Or a deployment that was vLLM's would lose its key unnoticed.
    )
    admin_key: str | None = setting(
        None,
        types.key,
        "lets its holder update the weights and pause the cell; prefer the variable",
        secret=True,
    )
    share_prefixes_across_keys: bool = switch(
        False, "let API keys reuse each other's cached prefixes, which shows what others have sent"
    )
    allowed_origins: tuple[str, ...] = setting(
        (), types.origins, 'web pages that may call the cell, such as ["https://chat.example"] or ["*"]'
    )
    ssl_certfile: str | None = setting(None, types.file, "a PEM chain, for TLS on HTTP and gRPC")
    ssl_keyfile: str | None = setting(None, types.file, "its key", default_help="in the same file")
    ssl_ca_certs: str | None = setting(None, types.file, "a client needs a certificate from one of these")

    # Requests
    served_model_name: tuple[str, ...] = list_setting(
        (), types.name, "names that requests may use; replies give the first", default_help="MODEL"
    )
    chat_template: str | None = setting(
        None, types.text("TEMPLATE"), "a Jinja template, or a file that holds one", default_help="the model's"
    )
    chat_template_content_format: str = setting(
        "auto", types.one_of(*ALLOWED_FORMATS), "a template gets content as a string, or with openai as parts"
    )
    default_chat_template_kwargs: str | None = setting(
        None, types.json_object, "the template's variables, unless a request sets them"
    )
    tool_call_parser: str | None = setting(
        None,
        types.one_of(*TOOL_CALL_PARSERS)._replace(metavar="FORMAT"),
        "how the model writes tool calls",
        default_help="the model's",
    )
    reasoning_parser: str | None = setting(
        None,
        types.one_of(*REASONING_PARSERS)._replace(metavar="FORMAT"),
        "how the model marks its reasoning",
        default_help="the model's",
    )
    generation_config: str = setting(
        "auto",
        types.text("SOURCE"),
        "of sampling defaults: auto for the model, vllm for none, or a folder with a generation_config.json",
    )
    override_generation_config: str | None = setting(
        None, types.json_object, "sampling defaults that replace those; max_new_tokens caps every request"
    )
    seed: int | None = setting(
        None,
        types.integer_between(0, 2**32 - 1),
        "decides the seeds that requests without one are given, in order of arrival",
        default_help="random seeds",
    )
    enable_tokenizer_info_endpoint: bool = switch(
        False, "serve /tokenizer_info, which shows the tokenizer's settings and the chat template"
    )
    enable_per_request_metrics: bool = switch(
        False, "add vLLM's `metrics` to completions and chat replies that have one choice"
    )
    enable_prefix_caching: bool = switch(True, "reuse the KV blocks of a prefix that was seen before")
    enable_log_requests: bool = switch(True, "log each request's times, and none of its text")
    disable_log_requests: bool = switch(False, "the same as --no-enable-log-requests")
    lora_modules: tuple[LoraModule, ...] = list_setting(
        (),
        types.FlagType("NAME=PATH", LoraModule.parse),
        "PEFT adapters that requests may name as their model, in folders or on the hub",
    )
    lora_dir: str | None = setting(
        None, types.folder, "lets clients load adapters from within this folder, and unload any"
    )

    # Images
    limit_mm_per_prompt: int = setting(999, media_flags.image_limit, "the most images in a prompt")
    mm_processor_kwargs: str = setting(
        "{}", media_flags.processor_options, 'options of the image processor, such as {"max_pixels": 1003520}'
    )
    allowed_media_domains: tuple[str, ...] = list_setting(
        (), media_flags.domain, "hosts from which an image's URL may be fetched"
    )

    # Overload. The default memory budget and the rest of the scheduler fit in 2 GiB together.
    max_queued_sequences: int = setting(4096, types.positive, "new requests are refused past this many")
    max_client_memory: int = setting(
        768 * 2**20, types.memory_size, "the budget for request bodies, queued prompts and unread replies"
    )
    max_stored_responses_memory: int = setting(
        128 * 2**20,
        types.memory_size_or_zero,
        "the memory for replies that /v1/responses stores; 0 stores none",
    )
    client_timeout: float = setting(
        60.0, types.timeout, "how long a client may take to start a request, send its body, or read more"
    )

    # Workers and drafters
    worker_addresses: tuple[str, ...] = list_setting(
        REQUIRED, types.address, "required; every address behind a name is a worker", role_only=True
    )
    drafter_addresses: tuple[str, ...] = list_setting(
        (), types.address, "the drafters, as the workers reach them", role_only=True
    )
    min_handover_tokens: int = setting(
        64, types.token_count, "a prompt with fewer uncached tokens is prefilled where it is decoded"
    )
    transfer_timeout: float = setting(10.0, types.timeout, "a KV transfer that takes longer is recomputed")
    heartbeat_timeout: float = setting(5.0, types.timeout, "a worker that is silent this long is lost")
    step_timeout: float = setting(120.0, types.timeout, "a worker whose step takes this long is lost")
    worker_wait_timeout: float = setting(60.0, types.seconds, "how long requests wait with no worker")
