"""`python -m benchmarks gpu` with no GPU: its dry run, its refusal, its arithmetic and its supervisor."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.commands import main
from benchmarks.gpu import attention, cases, child, matmuls
from benchmarks.gpu.cases import Case, Result, all_cases
from benchmarks.gpu.supervisor import run_cases
from benchmarks.gpu.table import tabulate
from benchmarks.gpu.trial import Run

_REST_OF_TERCET = ["tercet", "tercet_cli", "tercet_common", "tercet_platform", "tercet_runtime"]
_NOT_NEEDED = [
    *_REST_OF_TERCET,
    "tercet_scheduler",
    "tercet_worker",
    "grpc",
    "uvloop",
    "vllm",
    "transformers",
]


def benchmark(folder, *arguments, without=()):
    """Run the command where neither it nor its children can import those modules."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({[*_NOT_NEEDED, *without]}))"
    (folder / "sitecustomize.py").write_text(hide)
    paths = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", "gpu", "--timeout=300", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": paths, "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_the_dry_run_checks_every_kernel_and_prints_no_speed(tmp_path):
    done = benchmark(tmp_path, "--dry-run", "--sweep", f"--json={tmp_path}/figures.json")

    assert done.returncode == 0, done.stderr
    figures = json.loads((tmp_path / "figures.json").read_text())
    for case in all_cases(dry_run=True, sweep=True):
        result = figures["cases"][case.label]
        assert result["seconds"] is None
        if not case.trial.startswith(("limits", "torch")):
            assert result["status"] == "ok" and 0 < result["error"] < 0.01
    assert figures["cases"][f"{cases.TORCH_PREFILL}, flash_attention"]["status"] == "ok"
    assert figures["cases"][f"{cases.TORCH_PREFILL}, cudnn_attention"]["status"] == "not run"
    assert done.stdout.count("not measured; the target is") == 2 and "µs" not in done.stderr


def test_without_tokamax_only_its_experts_are_left_out(tmp_path):
    only = "--only", "Qwen3-30B, bfloat16, 16", "mxfp4, 40"
    done = benchmark(tmp_path, "--dry-run", *only, without=["tokamax", "qwix", "torch"])

    assert done.returncode == 0, done.stderr
    assert "bfloat16, 16 tokens | not run (tokamax is not installed) |" in done.stdout
    assert "mxfp4, 40 tokens | ok |" in done.stdout


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    done = benchmark(tmp_path)
    assert done.returncode == 1 and not done.stdout
    assert "JAX finds no NVIDIA GPU" in done.stderr and "--dry-run" in done.stderr


def test_a_name_that_no_case_has_is_refused():
    with pytest.raises(SystemExit, match=r"no case has 'decod!'.*attention, decode"):
        main(["gpu", "--only", "decod!"])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("name", "module", "kernel", "spoil"),
    [
        ("gate_up_proj, bfloat16, 16 tokens", matmuls.matmul, "matmul", lambda out: out.at[7].multiply(1.05)),
        ("gate_up_proj, bfloat16, 40 tokens", matmuls.matmul, "matmul", lambda out: out.at[4, 0].set(np.nan)),
        (cases.DECODE, attention.attention, "paged_attention", lambda out: (out[0], out[1].at[0, 0].set(0))),
    ],
)
def test_a_kernel_that_is_wrong_fails_the_command(name, module, kernel, spoil, monkeypatch):
    right = getattr(module, kernel)
    monkeypatch.setattr(module, kernel, lambda *inputs, **options: spoil(right(*inputs, **options)))
    (case,) = (each for each in all_cases(dry_run=True, sweep=False) if each.name == name)
    result = child.measure(case, child.set_up(case, "h100"), is_dry=True)
    assert tabulate([(case, result)], is_dry=True).failures == [f"{name}: an error of over 1%"]


def test_a_case_that_crashes_hangs_or_breaks_the_card_costs_no_other():
    fake = """if True:
        import json, os, sys, time
        is_broken = False
        for case in json.loads(sys.argv[1]):
            if case["name"] == "crash": os._exit(11)
            if case["name"] == "hang": time.sleep(600)
            is_broken |= case["name"] == "fault"
            print(json.dumps({"status": "failed" if is_broken else "ok"}), flush=True)
    """
    names = ["crash", "a", "fault", "b", "hang", "c"]
    results = run_cases([sys.executable, "-Sc", fake], [Case(name, "", {}) for name in names], timeout=3)
    assert [(result.status, result.note) for _, result in results] == [
        ("failed", "its process ended with status 11"),
        ("ok", ""),
        ("failed", ""),
        ("ok", ""),
        ("failed", "it took over 3 s"),
        ("ok", ""),
    ]


def test_a_calls_time_is_the_cards_and_not_that_of_queueing_it(monkeypatch):
    clock = {"host": 0.0, "card": 0.0}

    def start():
        clock["host"] += 1e-5
        clock["card"] = max(clock.values()) + 4e-4

    def wait():
        clock["host"] = max(clock.values()) + 1e-4

    monkeypatch.setattr(child.time, "perf_counter", lambda: clock["host"])
    assert child.seconds_for(Run(start, wait, lambda: None, calls=4), 0.05) == pytest.approx(1e-4, rel=0.01)


def test_the_ratios_are_to_the_best_bandwidth_and_to_torchs_fastest_back_end():
    def timed(name, seconds, status="ok", **work):
        return Case(name, "", {}), Result(status, device="A card", seconds=seconds, **work)

    results = [
        timed(cases.READ, 1, num_bytes=100),
        timed(cases.COPY, 2, num_bytes=100),
        timed(cases.DECODE, 4, num_bytes=300),
        timed(f"{cases.TORCH_PREFILL}, slow", 9, operations=60),
        timed(f"{cases.TORCH_PREFILL}, fast", 3, operations=60),
    ]
    caption = tabulate([*results, timed(cases.PREFILL, 4, operations=60)], is_dry=False).caption
    assert "75%, which meets the target of 70%" in caption
    assert "0.75×, which misses the target of 0.80×" in caption
    wrong = timed(cases.PREFILL, 1, "wrong", operations=60)
    assert tabulate([*results, wrong], is_dry=False).figures["prefill_to_torch"] is None


def test_decode_is_credited_with_the_keys_and_values_that_it_must_read():
    trial = attention.paged("h100", [(1, 300), (1, 20)], heads=4, kv_heads=2, head_dim=32, window=100)
    assert (trial.num_bytes, trial.operations) == (120 * 2 * 2 * 32 * 2, 120 * 4 * 32 * 4)
