"""Tries every architecture, and writes the table in docs/models.md. Or tries the model types given."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from tests.survey.registry import architectures
from tests.survey.trial import MATCHES, try_model

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARK = "<!-- `make models` writes the rest of this page. -->"
_MAX_REASON = 160


def main(model_types):
    # Each trial has a process of its own, forked from one that has paid for the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.survey.registry"])

    def run(entry):
        name, model_type, alias_of = entry
        with ProcessPoolExecutor(1, context) as process:
            outcome = process.submit(try_model, model_type).result()
        print(model_type, *outcome, sep="\t", flush=True)
        return name, alias_of, outcome

    entries = [entry for entry in architectures() if not model_types or entry.model_type in model_types]
    with ThreadPoolExecutor(2) as trials:
        results = list(trials.map(run, entries))
    if not model_types:
        PAGE.write_text("\n".join([PAGE.read_text().partition(MARK)[0] + MARK, "", *_table(results), ""]))


def _table(results):
    matching = {alias_of or name for name, alias_of, outcome in results if outcome.verdict == MATCHES}
    yield f"**{len(matching)} architectures match**, of {len(results)} tried. Aliases count once."
    yield from ("", "| Architecture | Result | Reason |", "|---|---|---|")
    for name, alias_of, (verdict, reason) in results:
        text = (
            reason.removeprefix(name).replace(", which Tercet does not support", "").replace("|", "/").strip()
        )
        shown = text if len(text) <= _MAX_REASON else f"{text[:_MAX_REASON]}..."
        yield f"| {name}{f' (as {alias_of})' if alias_of else ''} | {verdict} | {shown} |"


if __name__ == "__main__":
    main(sys.argv[1:])
