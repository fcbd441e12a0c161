"""The settings for dealing with clients, which a scheduler shares with its fronts."""

from dataclasses import dataclass

from tercet_common import flag_types as types
from tercet_common.dataclass_flags import list_setting, setting, switch
from tercet_common.inputs import media_flags
from tercet_common.settings.role import RoleSettings
from tercet_common.text.content_format import ALLOWED_FORMATS
from tercet_common.text.parser_names import REASONING_PARSERS, TOOL_CALL_PARSERS


@dataclass(frozen=True, kw_only=True)
class FrontendSettings(RoleSettings):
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
    keyless_metrics: bool = switch(False, "serve /metrics without an API key, for a router that sends none")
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
    enable_log_requests: bool = switch(True, "log each request's times, and none of its text")
    disable_log_requests: bool = switch(False, "the same as --no-enable-log-requests")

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

    @property
    def base_names(self) -> tuple[str, ...]:
        """The names under which the model is served, without its adapters."""
        return self.served_model_name or (self.source.model,)

    @property
    def num_tenants(self) -> int:
        return len(set(self.api_key)) or 1
