"""The example platform, installed as a user would install it, and copies of it with something wrong."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_cli.cell.child_commands import drafter_spec, worker_specs
from tercet_cli.check_platform import check_platform
from tercet_cli.errors import CommandError
from tercet_cli.flags.reader import read_values
from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_runtime.compilation_cache.cache_key import open_cache
from tercet_runtime.conformance import NonconformanceError, checks_for
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge.loader import load_model
from tercet_worker.loading import load_replica
from tests.runtime.test_logits import CHUNKS, TOKENS
from tests.support import tiny_tokenizers
from tests.support.checkpoints import tiny_checkpoint, transformers_logits
from tests.support.families import FAMILIES
from tests.support.processes import served

EXAMPLE = Path(__file__).parents[2] / "examples/platform"
TUNED = (Path(__file__).parents[1] / "support/tuned_platform.py").read_text()
SOURCE = (EXAMPLE / "tercet_example_platform/__init__.py").read_text()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    install = [sys.executable, "-m", "uv", "pip", "install", f"--python={sys.executable}", "--offline"]
    options = ["--no-cache", "--no-deps", "--no-build-isolation", f"--target={target}"]
    subprocess.run([*install, *options, EXAMPLE], check=True)
    return target


@pytest.fixture
def example(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


@pytest.fixture
def variant(tmp_path, monkeypatch):
    """Installs the example, or `source`, with one piece of its text replaced, over any earlier variant."""

    def install(old="", new="", *, name="variant", version="1", source=SOURCE):
        assert old in source
        (platform_class,) = re.findall(r"class (\w+Platform)", source)
        info = tmp_path / "variant.dist-info"
        for folder in (info, tmp_path / "variant"):
            folder.mkdir(exist_ok=True)
        (tmp_path / "variant/__init__.py").write_text(source.replace(old, new, 1))
        (info / "METADATA").write_text(f"Name: variant\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(f"[tercet.platforms]\n{name} = variant:{platform_class}\n")
        sys.modules.pop("variant", None)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield install
    sys.modules.pop("variant", None)


def run_checks(flags):
    return check_platform(read_values("check-platform", "", flags.split(), {}))


@pytest.mark.slow
def test_it_serves_a_model_with_transformers_logprobs(example, tmp_path):
    vocab_size = tiny_tokenizers.write_folder(tmp_path).get_vocab_size()
    folder = tiny_checkpoint(tmp_path, "llama", vocab_size=vocab_size)
    # This process has imported vLLM already. With the cache filled, the worker need not.
    sizes = {
        "max_num_batched_tokens": 16,
        "kv_staging_tokens": 0,
        "compilation_cache_dir": str(tmp_path / "cache"),
    }
    load_replica(WorkerSettings(source=ModelSource(model=str(folder)), platform="example", **sizes))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()]
    prompt = list(range(40, 61))
    request = pb.GenerateRequest(
        prompts=[pb.Prompt(token_ids=pb.TokenIds(ids=prompt))],
        temperature=0,
        max_tokens=12,
        ignore_eos=True,
        logprobs=0,
    )

    with served("--platform=example", *flags, model=folder) as cell:
        (choice,) = cell.stub.Generate(request).choices
        assert [worker.detail for worker in cell.status().workers] == ["example 1.0 (cpu)"]
        assert cell.metric("tercet_compilations_total") == 0

    logits = transformers_logits(folder, [*prompt, *choice.token_ids])[len(prompt) - 1 : -1]
    assert list(choice.token_ids) == logits.argmax(1).tolist()
    expected = logits.max(1) - np.log(np.exp(logits).sum(1))
    np.testing.assert_allclose([each.logprob for each in choice.logprobs], expected, atol=1e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("flags", ["", "--dtype bfloat16 -q int8 -tp 2"])
def test_it_passes_the_conformance_tests(flags, example, capsys):
    assert run_checks(f"--platform example {flags}") == 0
    assert capsys.readouterr().out.endswith("passed  model\n")


@pytest.mark.slow
def test_one_with_no_kernels_of_its_own_gets_working_ones(variant):
    variant(SOURCE[SOURCE.index("    def pack_weight") :], "")
    checks = checks_for(select_platform("variant"))
    for name in ("cache shape", "matmul", "embedding", "attention among NaN"):
        checks[name]()


@pytest.mark.slow
def test_one_whose_constructor_does_not_call_the_base_class_still_starts(variant):
    variant("    def memory", "    def __init__(self, setup):\n        pass\n\n    def memory")
    checks_for(select_platform("variant"))["matmul"]()


def test_its_own_attention_is_never_given_an_option_that_it_did_not_declare(example, variant, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "mistral", **FAMILIES["mistral"])
    with pytest.raises(
        StartupError, match=r"a sliding window, which the example 1\.0 platform does not have"
    ):
        load_model(folder, select_platform("example"))
    variant(SOURCE[SOURCE.index("    def cache_shape") :], "")
    platform = select_platform("variant")
    _, logits = Stepper(load_model(folder, platform), platform).run(TOKENS, CHUNKS, 32)
    np.testing.assert_allclose(logits, transformers_logits(folder, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_one_that_brings_experts_mla_and_quantized_weights_passes_their_checks(variant):
    variant(source=TUNED)
    checks = checks_for(select_platform("variant"))
    for name in ("matmul", "quantized weights", "experts", "latent attention"):
        checks[name]()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        (" - packed.zeros / 8", "", "quantized weights"),
        (">= jnp.cumsum", "> jnp.cumsum", "experts"),
        ('"tgk,gnk->tgn"', '"tgk,hnk->tgn"', "experts"),
        ("keys[:, :, :latent_dim]", "keys[:, :, -latent_dim:]", "latent attention"),
    ],
)
def test_wrong_experts_mla_or_quantized_weights_fail_their_check(old, new, check, variant):
    variant(old, new, source=TUNED)
    with pytest.raises(NonconformanceError):
        checks_for(select_platform("variant"))[check]()


@pytest.mark.slow
def test_its_own_experts_mla_and_quantized_weights_run_a_model(variant, tmp_path):
    variant(source=TUNED)
    folder = tiny_checkpoint(tmp_path / "model", "deepseek_v3", **FAMILIES["deepseek_v3"])

    def run(name, **flags):
        platform = select_platform(name, dtype="float32", **flags)
        stepper = Stepper(model := load_model(folder, platform), platform)
        return stepper.run(TOKENS, CHUNKS, 32)[1], model.weights.matrices, stepper.cache

    logits, _, cache = run("variant")
    np.testing.assert_allclose(logits, transformers_logits(folder, TOKENS), atol=1e-4, rtol=0)
    assert cache[0].shape[1:] == (32 + 8, 8)

    # The CPU multiplies FP8 codes exactly, so both compute the same rounded model.
    flags = {"quantization_rules": [r".*(_proj|experts|lm_head)=fp8"]}
    rounded, matrices, _ = run("variant", **flags)
    np.testing.assert_allclose(rounded, run("cpu", **flags)[0], atol=1e-4, rtol=0)
    assert (
        matrices["model.layers.1.mlp.experts.routed_experts.w13_weight"].codes.dtype.name == "float8_e4m3fn"
    )


def test_a_failure_to_read_its_memory_is_one_line(variant):
    variant("        shards = (shard", "        raise OSError('no driver')\n        shards = (shard")
    with pytest.raises(StartupError, match=r"^The platform 'variant 1' cannot read .*OSError: no driver$"):
        select_platform("variant").kv_memory_bytes(None)


def test_serve_gives_the_platform_to_its_workers_and_not_to_a_drafter_on_the_cpu():
    flags = "m --platform example -q int8 --speculative eagle3 --draft-model h"
    values = read_values("serve", "", [*flags.split(), "--draft-devices=cpu"], {})
    (worker,) = worker_specs(values, {})
    assert {"--platform=example", "--quantization=int8"} < set(worker.command)
    assert "--platform=example" not in drafter_spec(values, {}).command


@pytest.mark.slow
def test_the_command_runs_every_check_and_names_those_that_a_bad_mask_fails(variant, capsys):
    variant("<= position", "<= position + 1")
    with pytest.raises(CommandError, match="5 of 24 checks failed"):
        run_checks("--platform variant")
    output = capsys.readouterr().out
    assert "passed  matmul\n" in output
    assert "FAILED  attention: attention of 6 heads on 2 over 150 tokens is wrong in" in output
    assert "FAILED  model: " in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ("_MEMORY_BYTES - sum(", "2 * _MEMORY_BYTES - sum(", "memory"),
        ("(num_blocks, block_size, 2,", "(2, num_blocks, block_size,", "cache shape"),
        ("(product * packed.scales)", "product", "matmul"),
        (" * packed.scales[token_ids]", "", "embedding"),
        ("rows < layout.num_tokens", "True", "attention"),
        ("keys) * scale", "keys) / keys.shape[2] ** 0.5", "attention"),
        ("visible[:, None, None, None], entries", "True, entries", "attention among NaN"),
        (
            "        pages, slots",
            "        tables = len(cache) - 1 - tables\n        pages, slots",
            "attention on moved blocks",
        ),
    ],
)
def test_a_wrong_platform_fails_its_check(old, new, check, variant):
    variant(old, new)
    with pytest.raises(NonconformanceError):
        checks_for(select_platform("variant", quantization="int8"))[check]()


@pytest.mark.parametrize(
    ("asked", "flag", "choices"),
    [
        ({"dtype": "float16"}, "--dtype 'float16'", "auto, float32, bfloat16"),
        ({"kv_cache_dtype": "bfloat16"}, "--kv-cache-dtype 'bfloat16'", "auto, float32"),
        ({"quantization": "fp8"}, "--quantization 'fp8'", "None, int8"),
        ({"parallelism": Parallelism(shards=4)}, "--tensor-parallel-size 4", "1, 2"),
        ({"parallelism": Parallelism(stages=2)}, "--pipeline-parallel-size 2", "1"),
        ({"parallelism": Parallelism(dp_ranks=2)}, "--data-parallel-size 2", "1"),
    ],
)
def test_what_it_cannot_run_is_refused_with_what_it_can(asked, flag, choices, example):
    with pytest.raises(StartupError, match=rf"^{flag} .* 'example'\. Use one of: {choices}\.$"):
        select_platform("example", **asked)


def test_an_unknown_name_is_refused_with_the_known_ones(example):
    with pytest.raises(StartupError, match=r"'exmple' is not installed.*auto, cpu, gpu, tpu, example\.$"):
        select_platform("exmple")


def test_two_plugins_of_one_name_are_refused_by_their_distributions(example, variant):
    variant(name="example")
    with pytest.raises(StartupError, match=r"by tercet-example-platform 1\.0 and variant 1\. Uninstall"):
        select_platform("example")


def test_a_plugin_cannot_take_the_name_of_a_built_in_platform(variant):
    variant(name="cpu")
    assert select_platform("cpu").is_batch_invariant


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("import jax\n", "import a_missing_driver\n", "No module named 'a_missing_driver'"),
        ("import jax\n", "raise SystemExit('no card')\n", "SystemExit: no card"),
        ("(Platform):", ":", "not a subclass of tercet_platform.Platform"),
        ("def memory", "def memry", "abstract method 'memory'"),
        ("jax_backend =", "backend =", "no attribute 'jax_backend'"),
        ('("int8",)', '"int8"', "quantizations must be a sequence of str, not 'int8'"),
        ('"bfloat16")', '"int8")', "must be out of bfloat16, float16, float32"),
        ("block_size = 8", "block_size = 0", "block_size must be a positive int"),
    ],
)
def test_a_broken_plugin_is_named_and_harms_no_other(old, new, reason, example, variant):
    variant(old, new)
    assert [select_platform(name).name for name in ("auto", "example")] == ["cpu", "example 1.0"]
    assert "variant" not in sys.modules
    with pytest.raises(StartupError, match=f"'variant', of variant 1, cannot start: .*{reason}"):
        select_platform("variant")


def test_a_back_end_that_jax_lacks_is_named(variant):
    variant('jax_backend = "cpu"', 'jax_backend = "acme"')
    with pytest.raises(StartupError, match=r"JAX could not open its device: .*acme"):
        select_platform("variant")


def test_the_caches_key_follows_a_plugins_version_files_fingerprint_and_quantization(variant, tmp_path):
    def key(**options):
        return open_cache(str(tmp_path), select_platform("variant", **options)).key

    variant()
    keys = [key(), key(quantization="int8")]
    variant(version="2")
    keys.append(key())
    variant("/ 127", "/ 126")
    keys.append(key())
    variant()
    assert key() == keys[0]
    (tmp_path / "variant/kernels.bin").write_bytes(b"1")
    keys.append(key())
    sys.modules["variant"].ExamplePlatform.fingerprint = "driver 2"
    assert len({*keys, key()}) == 6
