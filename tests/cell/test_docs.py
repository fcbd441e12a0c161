"""Runs every example of the README and the docs, or has it read by what would run it, or says why not."""

import importlib.util
import itertools
import json
import re
import shlex
import sys
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import jsonschema
import pytest
import yaml

from benchmarks.commands import build_parser as benchmarks_parser
from tercet_cli.commands import COMMANDS
from tercet_cli.errors import UsageError
from tercet_cli.flags.reader import read_values
from tercet_cli.main import main
from tests.deploy.manifests import IMAGES, of_kind
from tests.languages.tools import require, run
from tests.support.examples import ROOT, Example, aimed_at, commands, examples, words

EXAMPLES = list(examples())
PYTHON_PAGES = {each.page for each in EXAMPLES if each.language == "python"}

# The pages whose fences with no language hold a diagram or a formula.
NOT_CODE = {"architecture.md", "sampling.md"}
# The pages whose requests the shared cell cannot answer. Those are checked against the API's schema.
NEED_ANOTHER_CELL = {"embeddings.md", "images.md", "lora.md", "reinforcement-learning.md"}
# Other tools' commands, which are not run here, by page.
NOT_RUN = {
    "models.md": ("python -m tests.template_survey",),
    "benchmarks.md": (  # llama.cpp
        *("cmake", "python convert_hf_to_gguf.py", "build/bin/llama-server"),
        *("python $LLAMA/convert_hf_to_gguf.py", "$LLAMA/build/bin/llama-server"),
    ),
    "deployment.md": ("docker", "kubectl"),  # Any command of Tercet's inside them is read.
    "evaluation.md": ("pip install", "lm-eval", "guidellm"),
    "from-vllm.md": ("python -m tests.flag_survey",),
    "installing.md": ("uv pip install --excludes",),
    "many-cells.md": ("pip install", "vllm-router"),
    "sharding.md": ("ray start",),
    "structured-output.md": ("python -m tests.schema_survey",),
}
# Those that another test runs, in these words or with its own paths and addresses.
RUN_ELSEWHERE = {
    "deployment.md": ("haproxy",),  # tests/deploy/test_upgrade.py
    "installing.md": ("pip",),  # tests/deploy/test_installs.py
    "kernels.md": (
        "pytest tests/kernels",
        "pytest tests/interpreter/test_gpu_attention.py",
        "pytest tests/kernels/test_gpu_attention_compile.py",
    ),
    "offline.md": ("pytest tests/offline",),
    "other-languages.md": ("grpcurl", "cd", "npm", "go"),  # tests/languages
    "writing-a-platform.md": ("pip install ./examples/platform",),  # tests/runtime/test_plugins.py
}
# Tercet's other commands start a role or take long, so their flags are only read.
QUICK = {"generate", "chat", "status", "health"}


def written_in(*languages):
    return pytest.mark.parametrize("example", [e for e in EXAMPLES if e.language in languages], ids=str)


def read(command, *arguments):
    if command == "--version":
        with pytest.raises(SystemExit, match="0"):
            main([command, *arguments])
        return {}
    assert command in COMMANDS
    return read_values(command, "", arguments, {})


def plain_words(command):
    """Without variables before it, a path to its environment, or `&`."""
    rest = itertools.dropwhile(lambda word: re.match(r"\w+=", word), words(command))
    return [word.removeprefix(".venv/bin/") for word in rest if word != "&"]


def check_command(example, command):
    """Fails if it is wrong or of no known kind. Tells whether the shared cell can run it."""
    has_cell = example.page not in NEED_ANOTHER_CELL
    match plain_words(command):
        case [] | ["export", *_]:
            return False
        case ["tercet", name, *arguments]:
            values = read(name, *arguments)
            return has_cell and name in QUICK and not values.keys() & {"address", "watch"}
        case ["curl", *_]:
            return has_cell
        case ["cat", ">", *_]:
            return True
        case ["make", target, *_]:
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        case ["python", "-m", "benchmarks", *arguments]:
            benchmarks_parser().parse_args(arguments)
        case ["python", "-m", module]:
            assert importlib.util.find_spec(module)
        case ["python", path, *_] | [path, *_] if "/" in path and (ROOT / path).is_file():
            pass  # A script of this repository, which has tests of its own.
        case other:
            known = NOT_RUN.get(example.page, ()) + RUN_ELSEWHERE.get(example.page, ())
            assert any(other[: len(each.split())] == each.split() for each in known), f"classify {other}"
            check_container(other)
    return False


def check_container(command):
    match command:
        case ["docker", "build", "--target", target, *_]:
            assert IMAGES[f"tercet-{target}"].entrypoint
        case ["docker", "run", *rest]:
            image = next(word for word in rest if word in IMAGES)
            read(*IMAGES[image].entrypoint[1:], *rest[rest.index(image) + 1 :])
        case ["docker", "compose", "exec", _, "tercet", *rest]:
            read(*rest)
        case ["kubectl", "exec", *rest]:
            read(*rest[rest.index("--") + 2 :])


def check_request(cell, arguments):
    (url,) = [word for word in arguments if ":8000/" in word]
    openapi = httpx.get(f"{cell.http_url}/openapi.json", trust_env=False).json()
    route = openapi["paths"][urlsplit(url if "//" in url else f"//{url}").path]
    if "-d" in arguments:
        schema = route["post"]["requestBody"]["content"]["application/json"]["schema"]
        body = json.loads(arguments[arguments.index("-d") + 1])
        jsonschema.Draft202012Validator(schema | {"components": openapi["components"]}).validate(body)


def test_every_example_is_in_a_language_that_is_tested():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    fences = sum(len(re.findall(r"^[ >]*(```|~~~)", page.read_text(), re.MULTILINE)) for page in pages)
    assert fences == 2 * len(EXAMPLES)
    tested = {"sh", "python", "json", "toml", "yaml", "go"}
    others = {(each.language, each.page) for each in EXAMPLES if each.language not in tested}
    # tests/languages/test_typescript.py runs the last.
    assert others == {("", page) for page in NOT_CODE} | {("ts", "other-languages.md")}


@pytest.mark.parametrize(
    "command", ["wget example", "tercet serve m --prot 1", "make tset", "docker run tercet-worker m --port 1"]
)
def test_a_wrong_or_unknown_command_is_noticed(command):
    with pytest.raises((AssertionError, UsageError)):
        check_command(Example("deployment.md", 1, "sh", command), command)


@written_in("sh")
def test_commands(example, cell, tmp_path):
    variables = {"TERCET_ADDRESS": cell.grpc_address, "TERCET_MAX_TOKENS": "8", "no_proxy": "127.0.0.1"}
    for command in commands(example.text):
        if words(command)[0] == "curl":
            check_request(cell, words(command))
        if not check_command(example, command):
            continue
        script = aimed_at(cell, command).replace("curl ", "curl --fail-with-body ")
        script = re.sub(r"^\S*tercet ", f"{shlex.quote(sys.executable)} -m tercet_cli ", script)
        # The docs' file of requests has a bad line on purpose.
        status = 1 if "--input" in command else 0
        result = run("sh", "-c", f"echo Hello | {script}", cwd=tmp_path, status=status, **variables)
        if status:
            results = map(json.loads, Path(tmp_path, "results.jsonl").read_text().splitlines())
            assert [each.get("error", {}).get("field") for each in results] == [None, None, "top_p"]
        elif not command.startswith("cat"):
            assert result.stdout.strip() and '{"error"' not in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(PYTHON_PAGES - NEED_ANOTHER_CELL))  # tests/images and tests/pooling.
def test_python(page, cell):
    """A page's examples build on each other."""
    names = {"__name__": "__main__"}
    for example in (each for each in EXAMPLES if (each.page, each.language) == (page, "python")):
        exec(compile(aimed_at(cell, example.text), str(example), "exec"), names)


@written_in("json", "toml")
def test_data(example):
    if example.language == "toml":
        assert tomllib.loads(example.text)
    else:
        is_one_value = not example.text.partition("\n")[0].endswith("}")
        assert all(map(json.loads, [example.text] if is_one_value else example.text.splitlines()))


@pytest.mark.slow
@written_in("go")
def test_go_parses(example, tmp_path):
    require("gofmt")
    (tmp_path / "main.go").write_text(f"package main\nfunc main() {{\n{example.text}}}\n")
    run("gofmt", "-e", tmp_path / "main.go")


@written_in("yaml")
def test_yaml(example, tmp_path):
    if "resources" not in (document := yaml.safe_load(example.text)):
        return
    require("kustomize")
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    (tmp_path / "cell").mkdir()
    (tmp_path / "cell/kustomization.yaml").write_text(example.text)
    objects = list(yaml.safe_load_all(run("kustomize", "build", tmp_path / "cell").stdout))
    containers = [
        each["spec"]["template"]["spec"]["containers"][0] for each in of_kind(objects, "Deployment").values()
    ]
    assert {each["image"] for each in containers} == {
        "{newName}:{newTag}".format(**each) for each in document["images"]
    }
    assert {each["envFrom"][0]["configMapRef"]["name"] for each in containers} == of_kind(
        objects, "ConfigMap"
    ).keys()
