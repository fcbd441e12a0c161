import dataclasses
import re
from pathlib import Path

import pytest

from tercet_cli.cell.child_commands import drafter_spec, scheduler_spec, worker_specs
from tercet_cli.commands import COMMANDS
from tercet_cli.errors import UsageError
from tercet_cli.flags.reader import read_values
from tercet_common import flag_types
from tercet_common.dataclass_flags import flags_of as declared_flags
from tercet_common.dataclass_flags import from_values, setting
from tercet_common.settings import (
    DrafterSettings,
    FrontSettings,
    LoraModule,
    ModelSource,
    SchedulerSettings,
    WorkerSettings,
)
from tercet_drafter.training.settings import TrainingSettings

MANUAL = (Path(__file__).parents[2] / "docs/command-line.md").read_text()
FLAGS = [flag for command in COMMANDS.values() for flag in command.flags.values()]


def flags_of(command):
    return COMMANDS[command].flags.values()


def read(line, **environ):
    command, *arguments = line.split() if isinstance(line, str) else line
    return read_values(command, "", arguments, environ)


def read_launch(launch):
    return read(launch.command[launch.command.index("tercet_cli") + 1 :], **launch.environment)


def problems(line, **environ):
    with pytest.raises(UsageError) as caught:
        read(line, **environ)
    return list(caught.value.problems)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-tp 2 --nnodes 2", "needs --master-addr"),
        ("-tp 3 -pp 2 --nnodes 2 --master-addr 10.0.0.1", "must divide"),
        ("-tp 2 --nnodes 2 --master-addr 10.0.0.1 --workers 2", "to one worker"),
        ("-tp 2 --ray-address 10.0.0.1:6379", "only with --nnodes"),
        ("-tp 4096 -dp 2", "8192 devices"),
    ],
)
def test_parallel_sizes_must_fit_the_hosts(flags, cause):
    (problem,) = problems(f"serve m {flags}")
    assert cause in problem


def test_only_the_scheduler_is_told_the_format_of_tool_calls():
    flags = "--tool-call-parser openai --reasoning-parser openai_gptoss"
    launch = scheduler_spec(read(f"serve m {flags}"), {}, ["a:1"], [])
    assert read_launch(launch)["tool_call_parser"] == "openai"
    assert read_launch(launch)["reasoning_parser"] == "openai_gptoss"
    assert read(f"worker m {flags}") == {"model": "m"}


@pytest.mark.parametrize("command", ["scheduler m", "drafter m --speculative ngram"])
def test_every_role_takes_the_defaults_of_a_workers_flags_for_meshes_and_weights(command):
    defaults = "-pp 1 -dp 1 --no-enable-expert-parallel -q None"
    assert read(f"{command} {defaults}") == read(command)


def test_adapters_go_to_the_scheduler_and_turn_on_the_workers_slots():
    described = '{"name": "b c", "path": "x=y", "base_model_name": "m", "is_3d_lora_weight": false}'
    values = read(["serve", "m", "--max-loras=2", "--lora-modules", "a=o/a", described])
    assert read_launch(scheduler_spec(values, {}, ["a:1"], []))["lora_modules"] == (
        LoraModule(name="a", path="o/a"),
        LoraModule(name="b c", path="x=y", base_model_name="m"),
    )
    (worker,) = map(read_launch, worker_specs(values, {"JAX_PLATFORMS": "cpu"}))
    assert (worker["enable_lora"], worker["max_loras"], "lora_modules" in worker) == (True, 2, False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-loras 2", "--max-loras applies only with --enable-lora"),
        ("--no-enable-lora --lora-dir d", "--lora-dir applies only with --enable-lora"),
        ("--enable-lora --max-cpu-loras 3", "at least --max-loras, 4"),
        ("--lora-modules a", "NAME=PATH"),
        ('--lora-modules {"name":"a"}', "a name and a path"),
        ('--lora-modules {"name":"a","path":"b","rank":1}', "'rank'"),
    ],
)
def test_flags_for_adapters_that_do_not_fit_are_named(flags, cause):
    (problem,) = problems(f"serve m {flags}")
    assert cause in problem


def test_a_vllm_command_line():
    assert read(
        "serve --model org/m --served-model-name a b --gpu_memory_utilization=0.8 --download_dir /x_y -tp 1 "
        "--tool-call-parser hermes --enable-auto-tool-choice --reasoning-parser qwen3 --dtype half "
        "--enable-chunked-prefill --generation-config vllm --no-enable_prefix_caching --no-enable-lora"
    ) == {
        "model": "org/m",
        "served_model_name": ("a", "b"),
        "gpu_memory_utilization": 0.8,
        "download_dir": "/x_y",
        "tensor_parallel_size": 1,
        "tool_call_parser": "hermes",
        "reasoning_parser": "qwen3",
        "dtype": "float16",
        "generation_config": "vllm",
        "enable_prefix_caching": False,
    }


@pytest.mark.parametrize(
    ("text", "count"),
    [("8192", 8192), ("8k", 8000), ("8K", 8192), ("25.6k", 25600), ("1M", 2**20), ("-1", None)],
)
def test_token_counts_are_read_as_vllm_reads_them(text, count):
    assert read(f"worker m --max-model-len {text}").get("max_model_len") == count


@pytest.mark.parametrize(
    "flags",
    [
        "--max-model-len 1.5K",
        "--max-model-len 0",
        "--kv-cache-tokens 9G",
        "--port 65536",
        "--workers 65",
        "--gpu-memory-utilization nan",
        "--shutdown-timeout inf",
        "--kv-cache-dtype int8",
        "--seed -1",
        "--tool-call-parser kimi_k3",
        "--reasoning-parser kimi_k3",
        "--tensor-parallel-size 0",
        "--prefill-workers -1",
        "--min-handover-tokens 0",
        "--transfer-timeout 0",
        "--heartbeat-timeout 0",
        "--step-timeout 0.0001",
        "--worker-wait-timeout -1",
        "--speculative medusa",
        "--num-speculative-tokens 17",
        "--draft-timeout-ms 0",
        "--draft-devices 0",
        "--draft-devices gpu",
        "--speculative-config [1]",
        "--quantization bitsandbytes",
        "--quantization-rules lm_head",
        "--quantization-rules (=int8",
    ],
)
def test_a_bad_value_is_named_with_its_flag(flags):
    flag, value = flags.split()
    (problem,) = problems(f"serve m {flags}")
    assert problem.startswith(f"{flag} ")
    assert repr(value) in problem


@pytest.mark.parametrize(
    ("flags", "roles"),
    [
        ("", {"worker-1": "both"}),
        ("--prefill-workers 0 --decode-workers 0", {"worker-1": "both"}),
        (
            "--prefill-workers 1 --decode-workers 2",
            {"prefill-1": "prefill", "decode-1": "decode", "decode-2": "decode"},
        ),
        ("--prefill-workers 1 --workers 1", {"prefill-1": "prefill", "worker-1": "both"}),
    ],
)
def test_serve_starts_a_worker_for_each_role(flags, roles):
    launches = worker_specs(read(f"serve m {flags}"), {"JAX_PLATFORMS": "cpu"})
    assert [(launch.name, read_launch(launch)["role"]) for launch in launches] == list(roles.items())


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("", 0),
        ("--kv-staging-tokens 1K", 1024),
        ("--workers 2", None),
        ("--decode-workers 1", None),
        ("--kv-offloading-size 1", None),
        ("--kv-offloading-dir kv", None),
    ],
)
def test_the_only_worker_of_a_cell_keeps_no_room_for_transfers(flags, tokens):
    launches = worker_specs(read(f"serve m {flags}"), {"JAX_PLATFORMS": "cpu"})
    assert {read_launch(launch).get("kv_staging_tokens") for launch in launches} == {tokens}


@pytest.mark.parametrize(("flags", "total"), [("--workers 0", 0), ("--workers 60 --decode-workers 5", 65)])
def test_the_number_of_workers_is_bounded(flags, total):
    (problem,) = problems(f"serve m {flags}")
    assert problem.endswith(f"between 1 and 64 workers, not {total}")


def test_the_transfer_host_is_one_ip_address():
    assert read("worker m --transfer-host [::1]")["transfer_host"] == "::1"
    for host in ("localhost", "0.0.0.0", "::", "127.0.0.1:1"):
        assert "must be one IP address" in problems(f"worker m --transfer-host {host}")[0]


def test_a_wrong_way_to_ask_for_roles_names_the_right_one():
    (problem,) = problems('serve m --kv-transfer-config {"kv_connector":"TPUConnector"}')
    assert "--prefill-workers and --decode-workers" in problem
    assert problems("serve m --role decode") == ["--role is not a flag of `tercet serve`, but of worker"]


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ('{"model":"[ngram]","num_speculative_tokens":3}', "--speculative ngram --num-speculative-tokens 3"),
        ('{"method":"eagle3","model":"h","revision":null}', "--speculative eagle3 --draft-model h"),
        ('{"method":"mtp","num_speculative_tokens":2}', "--speculative mtp --num-speculative-tokens 2"),
        ('{"model":"small"}', "--speculative draft --draft-model small"),
        (
            '{"method":"draft_model","model":"small","quantization":"int8"}',
            "--speculative draft --draft-model small --draft-quantization int8",
        ),
        ('{"method":"deepseek_mtp"}', "--speculative mtp"),
        (
            '{"method":"ngram","prompt_lookup_max":1} --speculative ngram',
            "--speculative ngram --prompt-lookup-min 1 --prompt-lookup-max 1",
        ),
        (
            '{"method":"ngram"} --prompt-lookup-min 30',
            "--speculative ngram --prompt-lookup-min 30 --prompt-lookup-max 30",
        ),
    ],
)
def test_vllms_speculative_config_is_the_plain_flags(config, flags):
    assert read(f"serve m --speculative-config {config}") == read(f"serve m {flags}")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('serve m -sc {"method":"medusa"}', "--speculative-config method 'medusa' is not supported"),
        ('serve m -sc {"method":"ngram","disable_logprobs":true}', "has 'disable_logprobs'"),
        ('serve m -sc {"num_speculative_tokens":2}', 'needs a "method"'),
        ("serve m --speculative draft", "--speculative draft needs --draft-model"),
        ("serve m --speculative mtp --draft-quantization int8", "applies only with --speculative draft"),
        ('serve m -sc {"method":"ngram","prompt_lookup_min":true}', "prompt_lookup_min must be a whole"),
        ('serve m -sc {"method":"ngram","num_speculative_tokens":0}', "from 1 to 16, not '0'"),
        ('serve m -sc {"method":"ngram"} --speculative eagle3', '--speculative is "eagle3", but'),
        ("serve m --num-speculative-tokens 2", "--num-speculative-tokens applies only with --speculative"),
        ("worker m --draft-timeout-ms 5", "--draft-timeout-ms applies only with --speculative"),
        ("serve m --speculative eagle3", "needs --draft-model"),
        ("serve m --speculative ngram --draft-model h", "--draft-model applies only with --speculative eag"),
        ("serve m --speculative eagle3 --draft-model h --prompt-lookup-min 2", "with --speculative ngram"),
        ("serve m --speculative ngram --prompt-lookup-min 4 --prompt-lookup-max 3", "4 is above"),
        ("serve m --speculative mtp --draft-model h", "mtp drafts with a layer of MODEL"),
        ("serve m --speculative mtp --prompt-lookup-min 2", "with --speculative ngram"),
        ("serve m --speculative mtp --load-format dummy", "mtp needs the checkpoint's weights"),
        ("serve m --speculative ngram --draft-devices worker", "only with --speculative draft, eagle3 or"),
        ("worker m --speculative mtp --draft-devices 1", "--draft-devices 1 is for `tercet serve`"),
        ("worker m --speculative eagle3 --draft-devices worker", "needs --draft-model"),
        ("worker m --speculative mtp --draft-devices worker --load-format dummy", "mtp needs the checkpoint"),
        ("drafter m", "--speculative is missing"),
        ("drafter m --speculative ngram --kv-cache-tokens 1K", "--kv-cache-tokens applies only with"),
    ],
)
def test_drafting_flags_that_do_not_fit_are_named(line, problem):
    (found,) = problems(line)
    assert problem in found


def test_every_problem_is_reported_at_once():
    found = problems(
        "serve --frobnicate 3 m --max-model-lenn 9 --max-num-b 4 -t --temperature 0 --port x "
        "--no-enable-auto-tool-choice --kv-transfer-config a --num-gpu-blocks-override 9",
        TERCET_HF_TOKEN="secret",
    )
    expected = [
        r"--frobnicate is not supported",
        r"--max-model-lenn is not supported; did you mean --max-model-len\?",
        r"--max-num-b is not supported; did you mean --max-num-batched-tokens\?",
        r"-t is not supported; did you mean -tp\?",
        r"--temperature is not a flag of `tercet serve`, but of chat and generate",
        r"--port must be .*",
        r"--kv-transfer-config is not supported by this version: .*",
        r"--no-enable-auto-tool-choice is not supported by this version: .*",
        r"TERCET_HF_TOKEN is not supported by this version: .*",
        r"--num-gpu-blocks-override is not supported by this version: use --kv-cache-tokens",
    ]
    assert re.fullmatch("\n".join(expected), "\n".join(found))
    assert "secret" not in str(found)


def test_a_missing_value_does_not_hide_unknown_flags():
    unknown, missing = problems("serve m --frobnicate --port")
    assert "--frobnicate" in unknown
    assert "--port" in missing


def test_operands():
    assert read("serve --port 1 m --model m") == {"model": "m", "port": 1}
    assert "twice" in problems("serve a --model b")[0]
    assert "quotes" in problems("generate two words")[0]
    assert read("generate --seed -1 -- --snake_case") == {"seed": -1, "prompt": "--snake_case"}
    assert read(["generate", "--what is_it?", "--stop=a b", "--stop", "c"]) == {
        "prompt": "--what is_it?",
        "stop": ("a b", "c"),
    }


def test_variables_set_flags_and_flags_win():
    assert read(
        "scheduler m --port 1",
        TERCET_MODEL="other",
        TERCET_PORT="unread",
        TERCET_GRPC_PORT="2",
        TERCET_HOST="",
        TERCET_WORKER_ADDRESSES="a:1 [::1]:2",
        TERCET_ENABLE_PREFIX_CACHING="0",
    ) == {
        "model": "m",
        "port": 1,
        "grpc_port": 2,
        "worker_addresses": ("a:1", "[::1]:2"),
        "enable_prefix_caching": False,
    }
    assert problems("worker m", TERCET_MAX_NUM_SEQS="many")[0].startswith("TERCET_MAX_NUM_SEQS must be")


def test_roles_can_share_the_workers_variables():
    shared = {
        "TERCET_QUANTIZATION": "int8",
        "TERCET_ENABLE_LORA": "true",
        "TERCET_TENSOR_PARALLEL_SIZE": "2",
        "TERCET_MAX_MODEL_LEN": "1K",
    }
    assert read("worker m", **shared).keys() == {
        "model",
        "quantization",
        "enable_lora",
        "tensor_parallel_size",
        "max_model_len",
    }
    assert read("scheduler m --worker-addresses a:1", **shared).keys() == {"model", "worker_addresses"}
    assert read("drafter m --speculative ngram", **shared) == {"model": "m", "speculative": "ngram"}
    assert "no code" in problems("worker m", TERCET_WORKER_CLS="mine")[0]


def test_kubernetes_service_links_give_one_warning(caplog):
    link = "tcp://127.0.0.1:8000"
    links = {"TERCET_PORT": link, "TERCET_PORT_8000_TCP": link, "TERCET_SERVICE_PORT": "8000"}
    assert read("serve m", **links) == {"model": "m"}
    (warning,) = caplog.messages
    assert warning.startswith("TERCET_PORT=")


def test_a_misspelt_variable_gives_a_warning(caplog):
    read("serve m", TERCET_MAX_MODEL_LENGTH="8", TERCET_CPU_THREADS="1")
    assert caplog.messages == ["TERCET_MAX_MODEL_LENGTH sets nothing; did you mean TERCET_MAX_MODEL_LEN?"]


@pytest.mark.parametrize(
    ("role", "settings"),
    [
        ("scheduler", SchedulerSettings),
        ("front", FrontSettings),
        ("worker", WorkerSettings),
        ("drafter", DrafterSettings),
        ("train-drafter", TrainingSettings),
    ],
)
def test_a_roles_flags_are_its_settings(role, settings):
    fields = {field.name for kind in (ModelSource, settings) for field in dataclasses.fields(kind)}
    keys = {flag.key for flag in flags_of(role) if flag.help}
    read_into_others = {"speculative_config", "kv_transfer_config", "cell_key_file", "config"}
    assert keys - read_into_others - {"log_format"} == fields - {"source"}


def test_serve_hands_each_child_its_own_flags():
    environ = {"TERCET_GRPC_PORT": "7", "TERCET_PORT": "tcp://x:1", "TERCET_DTYPE": "float32", "KEPT": "1"}
    line = [
        "serve",
        "m",
        "--host=::1",
        "--workers=2",
        "--served-model-name=-a",
        "--chat-template=--x\n{{ y }}",
    ]
    values = read([*line, "--no-enable-prefix-caching", "--max-model-len=1K"], **environ)

    def as_the_child_reads(launch):
        assert [name for name in launch.environment if name in environ] == ["KEPT"]
        return read_launch(launch)

    workers = worker_specs(values, environ | {"JAX_PLATFORMS": "cpu"})
    assert [as_the_child_reads(worker) for worker in workers] == 2 * [
        {
            "model": "m",
            "host": "::1",
            "grpc_port": 0,
            "role": "both",
            "dtype": "float32",
            "max_model_len": 1024,
        }
    ]
    assert as_the_child_reads(scheduler_spec(values, environ, ["[::1]:5", "[::1]:6"], [])) == {
        "model": "m",
        "host": "::1",
        "grpc_port": 7,
        "worker_addresses": ("[::1]:5", "[::1]:6"),
        "served_model_name": ("-a",),
        "chat_template": "--x\n{{ y }}",
        "enable_prefix_caching": False,
    }


@pytest.mark.parametrize(
    ("flags", "own"),
    [
        ("--speculative ngram --prompt-lookup-max 9", {"speculative": "ngram", "prompt_lookup_max": 9}),
        (
            '-sc {"method":"eagle3","model":"h"}',
            {"speculative": "eagle3", "draft_model": "h", "max_model_len": 64},
        ),
    ],
)
def test_the_drafter_gets_neither_the_targets_pool_nor_its_chip(flags, own):
    values = read(f"serve m --host 0.0.0.0 --kv-cache-tokens 1K --dtype half --max-model-len 64 {flags}")
    launch = drafter_spec(values, {"JAX_PLATFORMS": "tpu"})
    assert read_launch(launch) == {"model": "m", "host": "127.0.0.1", "grpc_port": 0, **own}
    assert launch.environment["JAX_PLATFORMS"] == "cpu"
    (worker,) = worker_specs(values, {"JAX_PLATFORMS": "cpu"})
    assert read_launch(worker)["speculative"] == own["speculative"]
    assert read_launch(scheduler_spec(values, {}, ["a:1"], ["a:2"]))["drafter_addresses"] == ("a:2",)


def test_a_restarted_child_is_given_the_ports_that_it_had():
    first = scheduler_spec(read("serve m --port 0 --grpc-port 0"), {}, ["a:1"], [])
    again = first.with_ports({"HTTP": "[::1]:5", "gRPC": "[::1]:6"})
    assert read_launch(again) == read_launch(first) | {"port": 5, "grpc_port": 6}


def test_workers_stay_on_loopback():
    (worker,) = worker_specs(read("serve m --host 0.0.0.0"), {"JAX_PLATFORMS": "cpu"})
    assert "--host=127.0.0.1" in worker.command


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_the_commands_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        read(f"{command} --help")
    listed = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert listed == {flag.name for flag in flags_of(command) if flag.help}


def test_the_manual_has_every_command_and_flag_and_no_other():
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", MANUAL, re.MULTILINE))
    assert set(re.findall(r"`tercet ([\w-]+)", first_cells)) == set(COMMANDS)
    assert set(re.findall(r"`(--?[\w-]+)", first_cells)) == {
        name for flag in FLAGS for name in (flag.name, flag.short) if name
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_gives_every_declared_default(command):
    # In every table of flags, Default is the last column but one.
    rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in MANUAL.splitlines() if line.startswith("| `--")]
    for flag in flags_of(command):
        if flag.default_text and not flag.default_help:
            own = [row for row in rows if re.search(rf"`{flag.name}[ `]", row[0])]
            words = {word for row in own for word in re.split(r"[`,; ]+", row[-2])}
            assert flag.default_text in words, flag.name


@pytest.mark.parametrize("command", COMMANDS)
def test_a_default_is_a_value_that_its_flag_takes(command):
    for flag in flags_of(command):
        if flag.default_text:
            assert flag.type.parse(flag.default_text) in (flag.default, None), flag.name


def test_one_declaration_gives_a_flag_its_variable_type_default_and_help(monkeypatch, capsys):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Extended(WorkerSettings):
        spare_tokens: int = setting(7, flag_types.token_count, "kept at 100% free")

    for command in ("serve", "worker"):
        monkeypatch.setitem(COMMANDS[command].flags, "spare_tokens", declared_flags(Extended)["spare_tokens"])

    def as_the_worker_reads(line, **environ):
        (launch,) = worker_specs(read(line, **environ), {"JAX_PLATFORMS": "cpu"})
        return from_values(Extended, read_launch(launch), source=None).spare_tokens

    assert as_the_worker_reads("serve m") == 7
    assert as_the_worker_reads("serve m", TERCET_SPARE_TOKENS="2K") == 2048
    assert as_the_worker_reads("serve m --spare-tokens 1k", TERCET_SPARE_TOKENS="2K") == 1000
    assert problems("serve m --spare-tokens 0")[0].startswith("--spare-tokens must be a count")
    with pytest.raises(SystemExit):
        read("worker --help")
    assert "--spare-tokens TOKENS kept at 100% free (default: 7)" in " ".join(capsys.readouterr().out.split())


def test_serve_takes_every_setting_of_a_role_but_those_that_it_decides():
    of_roles = declared_flags(SchedulerSettings, WorkerSettings, DrafterSettings)
    assert of_roles.keys() - COMMANDS["serve"].flags.keys() == {
        *("cell_tls_dir", "grpc_socket", "worker_addresses", "drafter_addresses", "front_port"),
        *("role", "transfer_host", "kv_transfer"),
    }


def test_allowed_origins_are_spelled_as_browsers_send_them_and_reach_the_scheduler():
    given = '["HTTPS://Chat.example:443", "http://localhost:80", "http://[::1]:8080", "*"]'
    values = read(["serve", "m", "--allowed-origins", given, "--max-client-memory", "1G"])
    child = read_launch(scheduler_spec(values, {}, ["a:1"], []))
    assert child["allowed_origins"] == ("https://chat.example", "http://localhost", "http://[::1]:8080", "*")
    assert child["max_client_memory"] == 2**30


@pytest.mark.parametrize("value", ["https://a.example", '["a.example"]', '["https://a.example/"]', "[1]"])
def test_an_origin_that_no_browser_would_send_is_refused(value):
    (problem,) = problems(["serve", "m", "--allowed-origins", value])
    assert problem.startswith("--allowed-origins")
