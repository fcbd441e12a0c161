"""The flags that choose a platform. What a plug-in can run is known only to the role that loads it."""

from collections.abc import Iterator

from tercet_cli.flags import parsers
from tercet_cli.flags.flag import CHECK, DRAFTER, PLAN, SERVE, WORKER, Flag, Values


def _name_unless(unset: str, value: str) -> str | None:
    return None if value == unset else parsers.text(value)


FLAGS = (
    Flag(
        "--platform",
        SERVE | WORKER | DRAFTER | CHECK,
        lambda value: _name_unless("auto", value),
        "NAME",
        "cpu, tpu, gpu or an installed plug-in (default: auto, a TPU or GPU if there is one)",
    ),
    Flag(
        "--quantization",
        SERVE | WORKER | CHECK,
        lambda value: _name_unless("None", value),
        "NAME",
        "how a plug-in platform quantizes the weights as it loads them (default: None)",
        short="-q",
    ),
    Flag(
        "--kv-cache-dtype",
        SERVE | WORKER | PLAN | CHECK,
        parsers.one_of("auto", "bfloat16", "float16", "float32"),
        "DTYPE",
        "for the KV pool: auto, bfloat16, float16 or float32 (default: auto)",
    ),
)


def misfits(values: Values) -> Iterator[str]:
    """A worker would refuse it too, but only once the weights were downloaded."""
    if "quantization" in values and "platform" not in values:
        yield (
            f"--quantization {values['quantization']!r} needs a --platform that has it: "
            "Tercet's own serve weights in 16 or 32 bits"
        )
