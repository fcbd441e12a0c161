"""Runs the self-test's steps in order."""

import asyncio
import os
import secrets
import shlex
import time
from pathlib import Path

import tercet
from tercet_cli.bench.settings import BenchSettings
from tercet_cli.commands import COMMANDS
from tercet_cli.errors import CommandError
from tercet_cli.extras import require_extra
from tercet_cli.roles import model_source
from tercet_cli.self_test.children import LoggedCommand
from tercet_cli.self_test.host import describe_host
from tercet_cli.self_test.promise import PromiseChecks
from tercet_cli.self_test.report import Report
from tercet_cli.self_test.settings import SelfTestSettings
from tercet_common.dataclass_flags import Values, from_values

# Streams, requests, prompt tokens and output tokens.
_WORKLOADS = {"one stream": (1, 2, 128, 128), "16 streams": (16, 32, 128, 64), "prompts": (1, 4, 1024, 1)}


def self_test(values: Values) -> int:
    source, settings = model_source(values), from_values(SelfTestSettings, values)
    require_extra("serve")
    from tercet_common import model_files

    model_files.fetch(source, weights=values.get("load_format") != "dummy")
    try:
        file = Path(settings.report).open("w", encoding="utf-8")  # noqa: SIM115
    except OSError as error:
        raise CommandError(f"cannot write --report {settings.report}: {error.strerror}") from None
    with file:
        report = Report(file)
        report.heading("Host")
        report.say("\n".join([_command_line(values), *describe_host(os.environ)]))
        _check_kernels(report, values, settings.step_wait)
        _check_cell(report, values, settings.step_wait)
        report.heading("Result")
        report.say(f"Failed: {', '.join(report.failures)}" if report.failures else "Everything passed.")
    print(f"The report is in {settings.report}.")
    if report.failures:
        raise CommandError("the self-test failed")
    return 0


def _command_line(values: Values) -> str:
    flags = COMMANDS["self-test"].flags
    shown = [(flags[key], value) for key, value in values.items() if not flags[key].secret]
    arguments = [each for flag, value in shown for each in flag.format_arguments(value)]
    return shlex.join(["tercet", "self-test", *arguments])


def _check_kernels(report: Report, values: Values, wait_seconds: float) -> None:
    report.heading("Conformance")
    with LoggedCommand("check-platform", values, wait_seconds) as checks, report.step("conformance"):
        try:
            checks.wait_for_success()
        finally:
            report.say(checks.output)


def _check_cell(report: Report, values: Values, wait_seconds: float) -> None:
    report.heading("Start-up")
    key, started = secrets.token_urlsafe(), time.monotonic()
    # A killed worker may take as long to come back as it did to start.
    private = {"port": 0, "grpc_port": 0, "api_key": (key,), "worker_wait_timeout": wait_seconds}
    with LoggedCommand("serve", values | private, wait_seconds) as cell:
        try:
            with report.step("the cell"):
                addresses = cell.wait_for_addresses()
                with tercet.Client(addresses["gRPC"], timeout=wait_seconds, api_key=key) as client:
                    _describe_cell(report, client, time.monotonic() - started)
                    _measure(report, f"http://{addresses['HTTP']}", key, client.model_info().max_model_len)
                    _check_promise(report, PromiseChecks(client, cell))
        finally:
            report.heading("The cell's log")
            report.quote(cell.output)


def _describe_cell(report: Report, client: tercet.Client, seconds: float) -> None:
    lines = [f"Ready after {seconds:.0f} s"]
    for worker in client.status().workers:
        pool = f"{worker.kv_blocks_total:,} blocks of {worker.block_size_tokens}"
        lines.append(f"Worker ({worker.role}): {worker.detail}, {pool}")
    # Replies can agree and all be wrong, which a reader sees at once.
    prompt = "The capital of France is"
    reply = client.generate(prompt, max_tokens=12, temperature=0).choices[0].text
    report.say("\n".join([*lines, f"Greedy, after {prompt!r}: {reply!r}"]))


def _measure(report: Report, url: str, key: str, context: int) -> None:
    from tercet_cli.bench.load import run_load
    from tercet_cli.bench.summary import describe

    report.heading("Speed")
    for name, (streams, requests, prompt_tokens, output_tokens) in _WORKLOADS.items():
        load = BenchSettings(
            url=url,
            api_key=key,
            concurrency=streams,
            num_prompts=requests,
            prompt_tokens=min(prompt_tokens, context // 2),
            max_tokens=min(output_tokens, context // 2),
        )
        with report.step(name):
            figures = asyncio.run(run_load(load))
            report.say(
                f"{name}, {load.prompt_tokens} tokens in and {load.max_tokens} out: {describe(figures)}"
            )
            if figures["failed_requests"]:
                raise CommandError(f"{figures['failed_requests']} requests failed")


def _check_promise(report: Report, checks: PromiseChecks) -> None:
    report.heading("The same request and seed")
    for name, ask in checks.cases.items():
        with report.step(name):
            report.say(f"passed  {name}: {checks.judge(ask())}")
