"""Checks the flags that depend on each other, once each has been parsed by itself."""

from collections.abc import Iterator

from tercet_cli.command_settings import MAX_WORKERS, ServeSettings
from tercet_common.dataclass_flags import Values, flag_name, flags_of, from_values
from tercet_common.parallelism import MAX_DEVICES
from tercet_common.quantization_rules import scheme_named
from tercet_common.settings import LoraSettings, ParallelSettings

_LORA_SOURCES = ("lora_modules", "lora_dir")  # In `serve`, either turns on the workers' --enable-lora.


def check_role_flags(values: Values) -> list[str]:
    """Returns what is wrong with the combination of a role's flags."""
    checks = (_check_worker_counts, _check_fronts, _check_parallelism, _check_quantization, _check_tls)
    return [problem for check in checks for problem in check(values)]


def resolve_lora(values: Values) -> tuple[Values, list[str]]:
    """Returns the values with `enable_lora` present only if LoRA is on, and what is wrong with them."""
    values = dict(values)
    if not values.pop("enable_lora", any(key in values for key in _LORA_SOURCES)):
        given = [flag_name(key) for key in (*_LORA_SOURCES, *flags_of(LoraSettings)) if key in values]
        return values, [f"{name} applies only with --enable-lora" for name in given]
    lora = from_values(LoraSettings, values)
    if lora.max_cpu_loras is not None and lora.max_cpu_loras < lora.max_loras:
        return values, [f"--max-cpu-loras must be at least --max-loras, {lora.max_loras}"]
    return values | {"enable_lora": True}, []


def _check_worker_counts(values: Values) -> Iterator[str]:
    if not 1 <= (total := len(from_values(ServeSettings, values).worker_roles)) <= MAX_WORKERS:
        flags = "--workers, --prefill-workers and --decode-workers"
        yield f"{flags} must come to between 1 and {MAX_WORKERS} workers, not {total}"


def _check_fronts(values: Values) -> Iterator[str]:
    if values.get("api_server_count") == 0 and "front_port" not in values:
        yield "--api-server-count 0 leaves no front; it is for `tercet scheduler` with --front-port"
    if "front_port" in values and not values.keys() & {"cell_key", "cell_key_file", "cell_tls_dir"}:
        yield (
            "--front-port needs --cell-key, --cell-key-file or --cell-tls-dir, "
            "since whoever joins there can do all that an API key or the admin key can"
        )


def _check_parallelism(values: Values) -> Iterator[str]:
    settings = from_values(ParallelSettings, values)
    devices, hosts = settings.parallelism.num_devices, settings.nnodes
    if devices > MAX_DEVICES:
        yield f"the parallel sizes multiply to {devices} devices, and the most is {MAX_DEVICES}"
    if hosts == 1:
        for key in ("master_addr", "ray_address"):
            if key in values:
                yield f"{flag_name(key)} applies only with --nnodes above 1"
        return
    if (in_stage := devices // settings.pipeline_parallel_size) % hosts:
        yield f"--nnodes {hosts} must divide --tensor-parallel-size times --data-parallel-size, {in_stage}"
    if settings.master_addr is None:
        yield "--nnodes needs --master-addr: this host's IP address, as its Ray node has it"
    if len(from_values(ServeSettings, values).worker_roles) > 1:
        yield "--nnodes gives all of this host to one worker; run `tercet worker` for each other replica"


def _check_quantization(values: Values) -> Iterator[str]:
    """Catches an unknown scheme before the download. With --platform, a plug-in may have its own."""
    if "quantization" in values and "platform" not in values:
        try:
            scheme_named(values["quantization"])
        except ValueError as error:
            yield f"--quantization {error}"


def _check_tls(values: Values) -> Iterator[str]:
    for key in ("ssl_keyfile", "ssl_ca_certs"):
        if key in values and "ssl_certfile" not in values:
            yield f"{flag_name(key)} applies only with --ssl-certfile"
    if "ssl_cert_reqs" in values and (values["ssl_cert_reqs"] == "2") != ("ssl_ca_certs" in values):
        yield "--ssl-cert-reqs is 2 with --ssl-ca-certs, and 0 without"
