"""vLLM's ways to give flags, and what becomes of those that Tercet lacks."""

import json

import pytest

from tercet_cli.cell.child_commands import drafter_spec, scheduler_spec, worker_specs
from tercet_cli.flags.vllm_flags import COMPAT_FLAGS
from tests.cli.test_flags import problems, read, read_launch

CONFIG = """\
# A comment
model: org/m
served_model_name: [a, "b c"]
max-model-len: 32_768
revision: 1.10
api-key: 0123
enable-prefix-caching: false
disable-log-requests: yes
trust-remote-code: true
quantization:
allowed-origins:
  - https://chat.example
hf-overrides:
  rope_parameters: {rope_type: yarn, rope_theta: 1e6}
speculative-config.method: ngram
"""
AS_FLAGS = [
    *("serve", "org/m", "--served-model-name", "a", "b c", "--max-model-len=32K", "--revision=1.10"),
    *("--api-key=0123", "--no-enable-prefix-caching", "--disable-log-requests", "--speculative=ngram"),
    '--allowed-origins=["https://chat.example"]',
    '--hf-overrides={"rope_parameters": {"rope_type": "yarn", "rope_theta": 1000000.0}}',
]


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8", newline="\n"):
        (path := tmp_path / "config.yaml").write_text(text, encoding, newline=newline)
        return f"--config {path}"

    return write


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_is_the_flags_that_it_lists(config, encoding, newline):
    assert read(f"serve {config(CONFIG, encoding, newline)}") == read(AS_FLAGS)


def test_the_command_line_wins_over_the_file_and_the_file_over_variables(config):
    flag = config("model: filed\nport: 1\nhost: filed\nserved-model-name: [a, b]\nhf-overrides: {a: 1}\n")
    typed = "--port 2 --served-model-name c --hf-overrides.b 2"
    values = read(f"serve typed {typed} {flag}", TERCET_HOST="variable", TERCET_GRPC_PORT="3")
    assert values == read(f"serve typed {typed} --host filed --grpc-port 3")
    assert read("serve", TERCET_CONFIG=flag.split()[1])["model"] == "filed"
    assert read(f"serve m {config('# Nothing yet')}") == {"model": "m"}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("port: many", "config.yaml, --port must be"),
        (
            "max-model-lenn: 1",
            "config.yaml, --max-model-lenn is not supported; did you mean --max-model-len?",
        ),
        ("middleware: secret", "config.yaml, --middleware is not supported by this version"),
        ("enforce-eager: maybe", "line 1: enforce-eager must be true or false"),
        ("port: 1\napi-key: secret: [", "is not valid YAML: line 2"),
        ("port: 1\n\thost: a", "is not valid YAML: line 2"),
        ("--port 1", "must have a line such as"),
        ("config: other.yaml", "names another file"),
        ("hf-overrides: !!python/object/apply:os.getpid []", "is not valid YAML"),
        ("hf-overrides: &self {a: *self}", "is not valid YAML"),
    ],
)
def test_a_bad_config_file_is_named_and_not_quoted(config, text, problem):
    (found,) = problems(f"serve m {config(text)}")
    assert problem in found and "secret" not in found


def test_dotted_flags_build_one_object():
    values = read(
        "serve --served-model-name a --hf_overrides.text_config.rope_theta 1e6 m --hf-overrides.name=x.y=z "
        "--hf-overrides.text_config.size 4K --hf-overrides.words+ no --hf-overrides.words+=yes,maybe "
        "--hf-overrides.shift -1 --default-chat-template-kwargs.enable_thinking False"
    )
    assert json.loads(values["hf_overrides"]) == {
        "text_config": {"rope_theta": 1e6, "size": 4096},
        "name": "x.y=z",
        "words": ["no", "yes", "maybe"],
        "shift": -1,
    }
    assert json.loads(values["default_chat_template_kwargs"]) == {"enable_thinking": False}
    assert (values["model"], values["served_model_name"]) == ("m", ("a",))


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--hf-overrides.a", "--hf-overrides.a needs a value"),
        ("--hf-overrides.a --port 1", "--hf-overrides.a needs a value"),
        ("--hf-overrides..a 1", "has an empty key"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "was given a value of its own"),
        ("--port.a 1", "--port must be a whole number"),
        ("--root-path /a?b", "must be a path such as"),
        ("--config /absent.yaml", "cannot be read: No such file"),
        ("--tokenizer-mode mistral", "'mistral' is not supported by this version: leave it out"),
        ("--structured-outputs-config.disable_any_whitespace true", "has 'disable_any_whitespace'"),
        ("--disable-auto-tool-choice", 'send tool_choice "none"'),
        ("--hf-token secret", "--hf-token is not supported by this version: set the variable HF_TOKEN"),
    ],
)
def test_what_cannot_be_honoured_is_refused(flags, problem):
    (found,) = problems(f"serve m {flags}")
    assert problem in found


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--disable-prefix-caching", "--no-enable-prefix-caching"),
        ("--device-memory-utilization 0.5", "--gpu-memory-utilization 0.5"),
        ("--spec-method ngram --spec-tokens 2", "--speculative ngram --num-speculative-tokens 2"),
        ("-sc.method ernie_mtp -sc.model m -sc.moe_backend triton", "--speculative mtp"),
        ("--root-path llm/v2/", "--root-path /llm/v2"),
        ("--root-path / --no-headless --node-rank 0", ""),
    ],
)
def test_vllms_spellings(theirs, ours):
    assert read(f"serve m {theirs}") == read(f"serve m {ours}")


def test_what_tunes_something_else_is_logged_once_and_reaches_no_child(caplog):
    flags = "--block-size 16 --block-size 32 --trust-remote-code -O3 -cc.mode 3 --cudagraph-capture-sizes 1 2"
    values = read(f"serve m {flags} --load-format fastsafetensors -q awq --enable-chunked-prefill")
    assert values == {"model": "m"}
    assert sorted(message.partition(" is ignored: ")[0] for message in caplog.messages) == [
        *("--block-size", "--compilation-config", "--cudagraph-capture-sizes", "--load-format"),
        *("--optimization-level", "--quantization", "--trust-remote-code"),
    ]
    assert read("serve m -q awq --platform plugin")["quantization"] == "awq"


def test_every_role_gets_the_overrides_and_the_tokenizer():
    values = read("serve m --hf-overrides.a 1 --tokenizer t --speculative ngram --seed 0 --root-path /p")
    cpu = {"JAX_PLATFORMS": "cpu"}
    launches = [
        scheduler_spec(values, {}, ["a:1"], []),
        *worker_specs(values, cpu),
        drafter_spec(values, cpu),
    ]
    children = list(map(read_launch, launches))
    assert {(child["hf_overrides"], child["tokenizer"]) for child in children} == {('{"a": 1}', "t")}
    assert (children[0]["seed"], children[0]["root_path"]) == (0, "/p")


def test_no_flag_is_sorted_twice():
    keys = [flag.key for flag in COMPAT_FLAGS]
    assert len(keys) == len(set(keys))
