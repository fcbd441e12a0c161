"""Every flag of `vllm serve` that is not a setting of Tercet's, and some that earlier versions had.

Every role has these, except where it has a real setting of the same name. `unbuilt` explains the notation.
"""

from collections.abc import Iterator
from itertools import chain

from tercet_cli.flags.kv_offloading import NO_CONNECTORS
from tercet_cli.flags.unbuilt import Ignored, ignored, ignored_but_for_keys, ignored_unless, only, refused
from tercet_common import flag_types as types
from tercet_common.dataclass_flags import Flag, flags_of
from tercet_common.settings import SchedulerSettings

# vLLM's names for flags that Tercet has under another.
ALIASES = {
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--spec-method": "--speculative",
    "--spec-model": "--draft-model",
    "--spec-tokens": "--num-speculative-tokens",
    "-n": "--nnodes",
    "-O": "--optimization-level",
}

_OWN_KERNELS = "the platform chooses the kernels"
_OWN_LOADER = "Tercet's own loader reads the .safetensors files of Hugging Face's layout"
_OWN_TIERS = "KV blocks go to Tercet's own tiers; see --kv-offloading-size and --kv-offloading-dir"
_NO_PLUGINS = "no code is loaded by name"
_WORKER_FLAG = "it is a flag of each worker"

_TUNING = (
    ignored(
        """attention-backend moe-backend linear-backend mamba-backend mamba-prefill-backend
        mamba-ssu-algorithm gdn-prefill-backend kda-prefill-backend kda-decode-backend
        sparse-indexer-topk-backend
        mm-encoder-attn-backend mm-encoder-attn-dtype mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-path
        mm-encoder-fp8-scale-save-margin kernel-config ir-op-priority ~monokernel ~enable-flashinfer-autotune
        ~disable-cascade-attn ~use-replayssm replayssm-buffer-len ~use-fp64-gumbel ~kv-sharing-fast-prefill
        ~enable-flash-late-interaction engram-config model-impl""",
        _OWN_KERNELS,
    ),
    ignored_but_for_keys("attention-config/-ac", ("use_non_causal",), _OWN_KERNELS, "leave that key out"),
    ignored_but_for_keys("additional-config", ("quantization",), _OWN_KERNELS, "use --quantization"),
    ignored_unless("~enforce-eager", "off", "steps are always compiled, by XLA"),
    ignored(
        """compilation-config/-cc optimization-level performance-mode cudagraph-capture-sizes+
        max-cudagraph-capture-size cuda-graph-sizes+ max-seq-len-to-capture jit-monitor-mode
        ~jit-monitor-verbose ~checkpoint-prepare-on-startup""",
        "steps are always compiled, by XLA",
    ),
    ignored(
        """block-size prefix-match-unit prefix-caching-hash-algo prefix-cache-retention-interval
        ~enable-extensible-kv-cache ~disable-hybrid-kv-cache-manager ~swa-bounded-replay mamba-cache-mode
        ~enable-mamba-shared-prefix-checkpoint ~enable-cumem-allocator watermark""",
        "the platform lays out the KV cache; see --kv-cache-tokens and --mamba-block-size",
    ),
    ignored_unless("mamba-cache-dtype mamba-ssm-cache-dtype", "float32", "recurrent state is always float32"),
    ignored(
        "~enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds",
        "recurrent state is always float32",
    ),
    ignored_unless("swap-space", "0", _OWN_TIERS),
    ignored_unless("kv-offloading-backend", "native", _OWN_TIERS),
    ignored("max-num-inflight-kv-loads max-async-kv-loads-per-step", _OWN_TIERS),
    ignored_unless("cpu-offload-gb", "0", "weights stay on the device; see --quantization"),
    ignored(
        """cpu-offload-params+ offload-backend offload-group-size offload-num-in-group offload-prefetch-step
        offload-params+ sleep-mode-backend ~sleep-mode-offload-cudagraph sleep-preserve-parameter-names+
        ~enable-nccl-comm-suspend""",
        "weights stay on the device; see --quantization",
    ),
    ignored_unless("~enable-chunked-prefill", "on", "prefill is always chunked, which changes no token"),
    ignored_unless("~async-scheduling", "on", "two steps are always in flight"),
    ignored_unless("scheduling-policy", "priority", "requests run by priority, and equals take turns"),
    ignored(
        """max-num-scheduled-tokens max-num-active-seqs long-prefill-token-threshold
        ~long-prefill-token-threshold-adaptive pp-microbatch-min-tokens ~scheduler-reserve-full-isl
        prefill-schedule-interval cache-aware-admission-window cache-aware-admission-threshold
        async-scheduling-depth num-scheduler-steps stream-interval ~disable-chunked-mm-input""",
        "the scheduler has other settings; see --max-num-seqs and --max-num-batched-tokens",
    ),
    ignored(
        """distributed-executor-backend master-port distributed-timeout-seconds
        cpu-distributed-timeout-seconds decode-context-parallel-size/-dcp prefill-context-parallel-size/-pcp
        dcp-comm-backend ~dcp-q-replicate dcp-kv-cache-interleave-size cp-kv-cache-interleave-size
        data-parallel-backend/-dpb data-parallel-rpc-port/-dpp data-parallel-supervisor-port
        data-parallel-coordinator-startup-timeout-seconds dp-supervisor-probe-interval-s
        dp-supervisor-probe-timeout-s dp-supervisor-probe-failure-threshold dp-sync-interval
        ~disable-nccl-for-dp-synchronization ~disable-custom-all-reduce all2all-backend ~enable-hc-sp
        ~enable-batch-sharded-sampling ~enable-shm-tensor-arena ~enable-dbo ubatch-size dbo-schedule
        dbo-decode-token-threshold dbo-prefill-token-threshold ~enable-eplb eplb-config
        expert-placement-strategy ~enable-ep-weight-filter ~numa-bind numa-bind-nodes+ numa-bind-cpus+""",
        "one process drives a host's devices, and XLA arranges what passes between them",
    ),
    ignored(
        "~enable-fault-tolerance fault-tolerance-config watchdog-config",
        "a lost worker's streams always move to another; see --step-timeout",
    ),
    ignored(
        """safetensors-load-strategy safetensors-prefetch-num-threads safetensors-prefetch-block-size
        ~shuffle-safetensors-files model-loader-extra-config max-parallel-loading-workers ignore-patterns+
        ~use-tqdm-on-load pt-load-map-location ~allow-deprecated-quantization""",
        _OWN_LOADER,
    ),
    ignored_unless("config-format", "auto", "the model is read from config.json, in Hugging Face's layout"),
    ignored_unless(
        "~trust-remote-code", "off", "a checkpoint's own code is never run, and one that needs it is refused"
    ),
    ignored("code-revision", "a checkpoint's own code is never run, and one that needs it is refused"),
    ignored(
        """mm-processor-cache-gb mm-processor-cache-type ~disable-mm-preprocessor-cache mm-hasher-algorithm
        mm-shm-cache-max-object-size-mb mm-shm-cache-buffer-name mm-encoder-tp-mode ~skip-mm-profiling
        mm-tensor-ipc mm-processor-device mm-ipc-gpu-memory-gb ~mm-device-do-normalize encoder-cache-size
        ec-manager-config""",
        "workers decode and encode images; see --encoder-cache-tokens",
    ),
    ignored("video-pruning-rate video-pruning-method", "a request with video or audio is refused"),
    ignored_but_for_keys(
        "media-io-kwargs", ("image",), "a request with video or audio is refused", "convert the images first"
    ),
    ignored(
        """~fully-sharded-loras max-expert-lora-rank lora-split-k-reduction ~specialize-active-lora
        ~enable-mixed-moe-lora-format ~enable-moe-shared-loras max-lora-cls-labels""",
        "adapters have one layout; see --max-loras and --max-lora-rank",
    ),
    ignored("guided-decoding-backend", "grammars always run on llguidance"),
    ignored_but_for_keys(
        "structured-outputs-config",
        (
            *("disable_any_whitespace", "disable_additional_properties", "enable_in_reasoning"),
            *("reasoning_parser", "reasoning_parser_plugin"),
        ),
        "grammars always run on llguidance",
        "use --reasoning-parser, or a request's structured_outputs",
    ),
    ignored(
        """renderer-num-workers ~disable-frontend-multiprocessing sse-keep-alive-interval
        h11-max-incomplete-event-size h11-max-header-count max-tokenize-tokens""",
        "the front end has limits of its own; see --max-client-memory and --client-timeout",
    ),
    ignored_unless(
        "~enable-prompt-tokens-details ~enable-request-id-headers ~enable-offline-docs",
        "on",
        "it is always on",
    ),
    ignored(
        """~disable-log-stats ~aggregate-engine-logging ~enable-server-load-tracking ~kv-cache-metrics
        kv-cache-metrics-sample ~cudagraph-metrics ~enable-mfu-metrics custom-histogram-buckets
        show-hidden-metrics-for-version per-request-spec-decode-metrics""",
        "statistics are in /metrics, and in each reply's timing",
    ),
    ignored(
        """log-level logging-config uvicorn-log-level ~disable-uvicorn-access-log
        disable-access-log-for-endpoints max-log-len ~enable-log-outputs ~enable-log-deltas ~log-error-stack
        ~enable-logging-iteration-details ~fail-on-environ-validation""",
        "the log has a line for each request, and none of its text; see --log-format",
    ),
    ignored(
        "profiler-config collect-detailed-traces+ ~enable-layerwise-nvtx-tracing ~ray-workers-use-nsight",
        "use `tercet profile`, or --otlp-traces-endpoint",
    ),
    ignored("fingerprint-mode fingerprint-value", "the fingerprint of a reply cannot be chosen"),
    ignored("~cohere-is-reasoning-model", "Cohere's chat API is not served"),
    ignored("~enable-scale-out", "the /render routes are always served, and the others that it adds never"),
)

_REFUSED = (
    only("~enable-auto-tool-choice", ("on",), 'send tool_choice "none" in a request'),
    only("tool-strict-level", ("auto", "None"), "send `strict: true` with each tool"),
    refused("~exclude-tools-when-tool-choice-none", "leave the tools out of such a request"),
    refused("tool-server", "tools are run by the client"),
    refused("tool-parser-plugin", f"{_NO_PLUGINS}; use a built-in --tool-call-parser"),
    refused("reasoning-parser-plugin", f"{_NO_PLUGINS}; use a built-in --reasoning-parser"),
    refused("reasoning-config", "use --reasoning-parser, which knows the model's tags"),
    refused("reasoning-effort-map", "send an effort that the template knows, or map it in --chat-template"),
    only("anthropic-disabled-thinking-effort", ("auto", "none"), "send chat_template_kwargs in a request"),
    only("cohere-format", ("cmd4",), "use --chat-template"),
    only("response-role", ("assistant",), "a reply's role is assistant"),
    only(
        "tokenizer-mode",
        ("auto", "hf"),
        "leave it out to use transformers' tokenizer, and give --chat-template if the checkpoint has none",
    ),
    refused("~skip-tokenizer-init ~tokens-only", "send token ids as the prompt, with return_token_ids"),
    refused("~trust-request-chat-template", "a request cannot bring a template; use --chat-template"),
    refused("~trust-request-mm-kwargs", "a request cannot set them; use --mm-processor-kwargs"),
    refused("~interleave-mm-strings", "use --chat-template-content-format openai"),
    refused("~return-tokens-as-token-ids", "send return_tokens_as_token_ids in a request"),
    refused("~enable-force-include-usage", "send stream_options.include_usage in a request"),
    refused("masked-token-ids+", "send logit_bias or allowed_token_ids in a request"),
    refused("logits-processors+", f"{_NO_PLUGINS}; send bad_words, logit_bias or a grammar in a request"),
    refused(
        "~enable-return-routed-experts ~return-sampling-mask ~enable-trace-replay aux-output-config",
        "a reply has only tokens and logprobs; see --logprobs-mode",
    ),
    refused("watermark-config diffusion-config/-dc", "tokens are only sampled one after another, unmarked"),
    refused("hf-config-path rope-scaling rope-theta ~disable-sliding-window", "use --hf-overrides"),
    refused("quantization-config", "use --quantization and --quantization-rules"),
    refused("kv-cache-dtype-skip-layers+", "all layers have one --kv-cache-dtype"),
    refused("task", "use --runner and --convert"),
    refused(
        "model-class-overrides worker-cls worker-extension-cls scheduler-cls io-processor-plugin",
        f"{_NO_PLUGINS}; a plug-in for other hardware is chosen by --platform",
    ),
    refused("middleware", f"{_NO_PLUGINS}; put a proxy in front of the cell"),
    refused("allowed-local-media-path", "a request cannot name a file; send the image as a data URL"),
    refused("~enable-mm-embeds mm-tensor-refs-config", "send images, or use --enable-prompt-embeds"),
    refused(
        """lora-target-modules+ default-mm-loras ~enable-tower-connector-lora
        ~enable-lora-embedding-modules""",
        "a request names its adapter, which changes the language model's linear layers that it lists",
    ),
    refused("hf-token", "set the variable HF_TOKEN"),
    refused("uds", "use --host and --port"),
    refused("~grpc", "Tercet's own gRPC API is always served, at --grpc-port"),
    refused("~allow-credentials", "a page sends the API key as a header; see --allowed-origins"),
    only("allowed-methods allowed-headers", ('["*"]',), "use --allowed-origins"),
    refused("ssl-ciphers ~enable-ssl-refresh", "restart for a new certificate, or end TLS at a proxy"),
    refused("~disable-fastapi-docs", "block /docs at a proxy; --api-key guards /openapi.json"),
    refused("max-num-queued-reqs", "use --max-queued-sequences"),
    refused("max-num-queued-tokens", "use --max-client-memory"),
    refused("num-gpu-blocks-override kv-cache-memory-bytes", "use --kv-cache-tokens"),
    refused("device", "use --platform"),
    refused("device-ids", "set TPU_VISIBLE_CHIPS or CUDA_VISIBLE_DEVICES"),
    refused("~enable-sleep-mode", "weights stay on the device; POST /pause refuses requests"),
    refused("weight-transfer-config", "use --weights-dir, and POST /update_weights_from_disk"),
    refused("kv-transfer-config ec-transfer-config ~mm-encoder-only", NO_CONNECTORS),
    refused("ec-events-config", "the encoder cache publishes no events; see --kv-events-config"),
    only("node-rank/-r", ("0",), "one worker joins the other hosts through Ray; see --nnodes"),
    refused(
        """~headless headless-client-handshake-address data-parallel-rank/-dpn data-parallel-start-rank/-dpr
        data-parallel-size-local/-dpl data-parallel-address/-dpa ~data-parallel-hybrid-lb/-dph
        ~data-parallel-external-lb/-dpe ~data-parallel-multi-port-external-lb/-dpm ~enable-elastic-ep
        elastic-ep-max-dp-size""",
        "run `tercet worker` on each host, and give `tercet scheduler` their --worker-addresses",
    ),
)


def _ignored_scheduler_flags(*keys: str) -> Iterator[Flag]:
    """Lets another role be given the scheduler's arguments. A value is checked and then dropped."""
    for flag in map(flags_of(SchedulerSettings).__getitem__, keys):

        def parse(value: str, flag: Flag = flag) -> None:
            flag.type.parse(value)

        yield Flag(flag.key, types.FlagType("", parse), arity=flag.arity)


# One role's settings, as the other roles take them.
_OF_ANOTHER_ROLE = (
    only("tensor-parallel-size/-tp pipeline-parallel-size/-pp data-parallel-size/-dp", ("1",), _WORKER_FLAG),
    refused("~enable-expert-parallel/-ep ~enable-lora", _WORKER_FLAG),
    ignored_unless("kv-offloading-size", "0", _WORKER_FLAG),
    only("quantization/-q", ("None",), _WORKER_FLAG),
    only("chat-template-content-format", ("auto", "string"), "it is a flag of the scheduler"),
    _ignored_scheduler_flags(
        *("tool_call_parser", "reasoning_parser", "enable_log_requests", "disable_log_requests"),
        *("seed", "override_generation_config"),
    ),
)

COMPAT_FLAGS = tuple(chain(*_TUNING, *_REFUSED, *_OF_ANOTHER_ROLE))
# Only for commands with a frontend. The value is kept, to be checked against --ssl-ca-certs.
FRONTEND_COMPAT_FLAGS = (Flag("ssl_cert_reqs", types.one_of("0", "2")),)

# Other ways to read the same weights.
_LOADERS = ("hf", "mistral", "fastsafetensors", "instanttensor", "runai_streamer")
# With these, vLLM only confirms what a quantized checkpoint says of itself.
_CHECKPOINT_FORMATS = (
    *("awq", "auto_awq", "awq_marlin", "gptq", "auto_gptq", "gptq_marlin", "moe_wna16"),
    *("compressed-tensors", "modelopt", "modelopt_fp4", "gpt_oss_mxfp4"),
)


def ignored_value(key: str, text: str, *, has_plugin: bool) -> Ignored | None:
    """Recognizes a value of vLLM's, for one of Tercet's real settings, that changes nothing."""
    if key == "load_format" and text in _LOADERS:
        return Ignored(_OWN_LOADER)
    if key == "quantization" and text in _CHECKPOINT_FORMATS and not has_plugin:  # It may have such a scheme.
        return Ignored("the checkpoint says how it is quantized")
    return None
