"""The tables at the end of docs/models.md."""

from pathlib import Path

from tests.survey.trial import MATCHES

PAGE = Path(__file__).parents[2] / "docs" / "models.md"

_MARK = "<!-- `make models` writes the rest of this page. -->"
_MAX_REASON = 200


def write_tables(outcomes):
    """From every architecture's outcome."""
    text = {each: outcome for each, outcome in outcomes.items() if not each.is_multimodal}
    multimodal = {each: outcome for each, outcome in outcomes.items() if each.is_multimodal}
    lines = [
        PAGE.read_text().partition(_MARK)[0] + _MARK,
        *_table("Text models", text),
        *_table("Multimodal checkpoints, as text models", multimodal),
    ]
    PAGE.write_text("\n".join(lines) + "\n")


def _table(title, outcomes):
    matching = [each for each, outcome in outcomes.items() if outcome.verdict == MATCHES]
    distinct = {each.alias_of or each.name for each in matching}
    return [
        "",
        f"### {title}",
        "",
        f"Of {len(outcomes)} architectures, {len(matching)} match: "
        f"**{len(distinct)}** with aliases counted once.",
        "",
        "| Architecture | Result | Reason |",
        "|---|---|---|",
        *(row(each, outcome) for each, outcome in outcomes.items()),
    ]


def row(architecture, outcome):
    name, alias_of = architecture.name, architecture.alias_of
    reason = outcome.reason.replace(f"{name} ", "It " if outcome.reason.startswith(name) else "it ")
    reason = reason.replace(", which Tercet does not support", "").replace("|", "/")
    if len(reason) > _MAX_REASON:
        reason = f"{reason[:_MAX_REASON]}..."
    return f"| {name}{f' (alias of {alias_of})' if alias_of else ''} | {outcome.verdict} | {reason} |"
