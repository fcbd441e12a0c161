"""The settings of the commands themselves. Those of the three roles are in `tercet_common.settings`."""

from dataclasses import dataclass

from tercet_common import flag_types as types
from tercet_common.dataclass_flags import REQUIRED, Arity, same_as, setting, switch
from tercet_common.protocol import MAX_PROFILE_MS
from tercet_common.settings import RoleSettings, SchedulerSettings, WorkerSettings

MAX_WORKERS = 64

_worker_count = types.integer_between(0, MAX_WORKERS)


@dataclass(frozen=True, kw_only=True)
class ProcessSettings:
    config: str | None = setting(None, types.file, "a YAML file of flags; those on the command line win")
    log_format: str = setting("text", types.one_of("text", "json"), "json writes one object for each line")
    cell_key_file: str | None = setting(
        None, types.file, "holds the key, unless --cell-key is given; made if it is missing", role_only=True
    )


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    workers: int | None = setting(
        None, _worker_count, "workers that prefill and decode", default_help="1, or 0 if there are others"
    )
    prefill_workers: int = setting(0, _worker_count, "workers that prefill long prompts")
    decode_workers: int = setting(0, _worker_count, "workers that take over from them")

    @property
    def worker_roles(self) -> list[str]:
        """The --role of each worker."""
        roles = ["prefill"] * self.prefill_workers + ["decode"] * self.decode_workers
        if self.workers is None:
            return roles or ["both"]
        return roles + ["both"] * self.workers


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    target: str = setting(REQUIRED, types.text("SLICE"), "required; the devices, such as v6e-8 or h100-2")
    max_num_seqs: int | None = setting(None, types.positive, "streams that it must hold", default_help="1")
    json: bool = switch(False, "print the plan as JSON")


@dataclass(frozen=True, kw_only=True)
class CheckPlatformSettings:
    platform: str = same_as(WorkerSettings, "platform")
    dtype: str = same_as(WorkerSettings, "dtype")
    kv_cache_dtype: str = same_as(WorkerSettings, "kv_cache_dtype")
    quantization: str | None = same_as(WorkerSettings, "quantization")
    tensor_parallel_size: int = same_as(WorkerSettings, "tensor_parallel_size")
    gpu_memory_utilization: float | None = same_as(WorkerSettings, "gpu_memory_utilization")
    simulate: str | None = setting(
        None,
        types.one_of("v5e", "v6e", "v7x", "h100", "h200", "a100", "l4"),
        "run this TPU's or GPU's real kernels on the CPU, in an interpreter",
    )


@dataclass(frozen=True, kw_only=True)
class ConnectionSettings:
    address: str = setting(
        f"{SchedulerSettings.host}:{SchedulerSettings.grpc_port}", types.address, "the gRPC address to call"
    )
    timeout: float | None = setting(None, types.seconds, "for a request")
    tls: bool | None = switch(None, "use TLS", default_help="with any --ssl flag")
    ssl_ca_certs: str | None = setting(
        None, types.file, "the authorities that vouch for the cell", default_help="the public ones"
    )
    ssl_certfile: str | None = setting(None, types.file, "the client's PEM chain, if the cell asks for one")
    ssl_keyfile: str | None = same_as(SchedulerSettings, "ssl_keyfile")


@dataclass(frozen=True, kw_only=True)
class ClientSettings(ConnectionSettings):
    api_key: str | None = same_as(
        SchedulerSettings,
        "api_key",
        default=None,
        help="sent with each call",
        # A variable that is shared with a scheduler may hold several keys. The first is used.
        type=types.FlagType("KEY", lambda keys: types.key.parse(keys.strip(" ").partition(" ")[0])),
        arity=Arity.ONE,
    )


@dataclass(frozen=True, kw_only=True)
class HealthSettings(ConnectionSettings):
    # A probe must not wait forever for a role that has frozen.
    timeout: float = same_as(ConnectionSettings, "timeout", default=10)
    live: bool = switch(False, "check liveness instead of readiness")


@dataclass(frozen=True, kw_only=True)
class StatusSettings(ClientSettings):
    timeout: float = same_as(HealthSettings, "timeout")
    json: bool = switch(False, "print the whole reply as JSON")
    watch: bool = switch(False, "refresh each second, until Ctrl-C")


@dataclass(frozen=True, kw_only=True)
class ProfileSettings(ClientSettings):
    worker_address: str | None = setting(
        None, types.address, "the worker to trace", default_help="the cell's only one"
    )
    seconds: float = setting(2, types.positive_up_to(MAX_PROFILE_MS / 1000, "SECONDS"), "how long to trace")
    output_dir: str = setting("tercet-profile", types.folder, "for the trace")
    cell_key: str | None = same_as(RoleSettings, "cell_key")
    cell_key_file: str | None = same_as(ProcessSettings, "cell_key_file", help="holds the cell key")
    cell_tls_dir: str | None = same_as(RoleSettings, "cell_tls_dir")


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """Each is sent as the request field of the same name, whose range the cell checks."""

    max_tokens: int | None = setting(None, types.integer, "in a reply", default_help="to the context's end")
    seed: int | None = setting(None, types.integer, "the same request and seed give the same tokens")
    temperature: float | None = setting(None, types.number, "0 takes the likeliest token")
    top_k: int | None = setting(None, types.integer, "sample among the N likeliest tokens")
    top_p: float | None = setting(None, types.number, "sample among the likeliest tokens that sum to X")
    min_p: float | None = setting(None, types.number, "drop tokens below this share of the likeliest")
    presence_penalty: float | None = setting(None, types.number, "for tokens that are in the output")
    frequency_penalty: float | None = setting(None, types.number, "for each time that they are")
    repetition_penalty: float | None = setting(None, types.number, "for tokens in the prompt or output")
    stop: tuple[str, ...] = setting(
        (), types.text("TEXT"), "ends the reply; repeatable", arity=Arity.REPEATED
    )


@dataclass(frozen=True, kw_only=True)
class ChatSettings(SamplingSettings, ClientSettings):
    system_prompt: str | None = setting(None, types.text("TEXT"), "the conversation's system message")
    image: tuple[str, ...] = setting(
        (),
        types.text("IMAGE"),
        "a file or URL to send with the first message; repeatable",
        arity=Arity.REPEATED,
    )
    # Not --model: TERCET_MODEL, which roles read, may be a folder that the cell serves under another name.
    model_name: str | None = setting(None, types.name, "a LoRA adapter to run with")


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(ChatSettings):
    json: bool = same_as(StatusSettings, "json")
    raw: bool = switch(False, "continue PROMPT without the chat template")
    input: str | None = setting(None, types.file, "a JSON Lines file of requests, instead of PROMPT")
    output: str | None = setting(None, types.file, "for their results", default_help="standard output")
    concurrency: int = setting(64, types.integer_between(1, 1024), "requests of --input that run at once")
