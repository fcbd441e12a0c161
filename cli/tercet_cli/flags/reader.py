"""Reads a command's flags from its arguments, its --config and the environment, and reports every problem.

argparse only splits the arguments and writes --help. Values are parsed here, since argparse would stop at
the first bad one.
"""

import argparse
import difflib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from tercet_cli import SERVER_COMMANDS
from tercet_cli.commands import COMMANDS, VARIABLES
from tercet_cli.errors import UsageError
from tercet_cli.extras import require_extra
from tercet_cli.flags.combinations import check_role_flags, resolve_lora
from tercet_cli.flags.kv_offloading import resolve_tiers
from tercet_cli.flags.speculative import resolve_speculative
from tercet_cli.flags.spellings import respell
from tercet_cli.flags.unbuilt import Ignored
from tercet_cli.flags.vllm_flags import ignored_value
from tercet_common.dataclass_flags import Arity, Flag, Values

logger = logging.getLogger(__name__)

type _Given = dict[str, Any]  # Unparsed, by `Flag.key`: a list of texts, or a switch's state.

_ROLE_SETTINGS = {key for name in SERVER_COMMANDS for key, flag in COMMANDS[name].flags.items() if flag.help}
_EXTRAS = {name: name for name in SERVER_COMMANDS} | {"front": "scheduler"}
_ARGPARSE_OPTIONS: dict[Arity, dict[str, Any]] = {
    Arity.ONE: {"nargs": 1},
    Arity.MANY: {"nargs": "+", "action": "extend"},
    Arity.REPEATED: {"action": "append"},
    Arity.SWITCH: {"action": argparse.BooleanOptionalAction},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def read_values(command: str, summary: str, arguments: Sequence[str], environ: Mapping[str, str]) -> Values:
    """Returns the flags that were set. A positional argument is under "model" or "prompt"."""
    flags, parser = COMMANDS[command].flags, _build_parser(command, summary)
    typed, problems = _split(command, parser, arguments)
    filed, origins = {}, {}
    if "config" in flags and (paths := _find_texts(flags["config"], typed, environ)[1]):
        filed = _split_config(command, parser, paths[0], problems)
        origins = dict.fromkeys(filed.keys() - typed.keys(), f"in {paths[0]}, ")
    given = filed | typed
    values, ignored = _parse(flags, given, origins, environ, problems)
    values.pop("config", None)
    # A flag that was refused would look missing, so combinations are checked only without one.
    if not problems and command in SERVER_COMMANDS:
        values, problems = resolve_speculative(command, values, given)
        problems += check_role_flags(values)
    if not problems and "enable_lora" in flags:
        values, problems = resolve_lora(values)
    if not problems and "kv_offloading_dir" in flags:
        values, problems = resolve_tiers(values)
    if problems:
        raise UsageError(*problems)
    for name, reason in ignored.items():
        logger.warning("%s is ignored: %s", name, reason)
    _warn_of_misspelt_variables(command, environ)
    return values


def _split(command: str, parser: _Parser, arguments: Sequence[str]) -> tuple[_Given, list[str]]:
    """Returns each flag's texts, and any problems."""
    known, unknown = respell(arguments, {"-h", "--help", *_spellings(command)})
    problems = [_explain_unknown(command, name) for name in unknown]
    try:
        namespace, extra = parser.parse_known_args(known)
    except UsageError as error:
        raise UsageError(*problems, *error.problems) from None
    given = {key: value for key, value in vars(namespace).items() if value is not None}
    # An unknown flag's value would look like a positional argument, so those are checked only without one.
    if not unknown:
        problems += _take_positional(command, given, extra)
    return given, problems


def _split_config(command: str, parser: _Parser, path: str, problems: list[str]) -> _Given:
    require_extra(_EXTRAS.get(command, "serve"))  # The client alone cannot read YAML.
    from tercet_cli.flags.config_file import read_arguments

    try:
        given, found = _split(command, parser, read_arguments(path, _spellings(command)))
    except UsageError as error:
        problems += error.problems
        return {}
    if "config" in given:
        found.append("--config names another file, which is not supported")
    problems += (f"in {path}, {problem}" for problem in found)
    return given


def _parse(
    flags: Mapping[str, Flag],
    given: _Given,
    origins: Mapping[str, str],
    environ: Mapping[str, str],
    problems: list[str],
) -> tuple[Values, dict[str, str]]:
    """Returns the values, and the reasons for the flags that are ignored. Adds to `problems`."""
    values, ignored = {"prompt": given["prompt"]} if "prompt" in given else {}, {}
    platforms = _find_texts(flags["platform"], given, environ)[1] if "platform" in flags else []
    has_plugin = not set(platforms) <= {"auto", "cpu", "tpu", "gpu"}
    for key, flag in flags.items():
        # Roles may share an environment, so a variable that is another role's setting is not refused.
        is_for_another_role = flag.help is None and key in _ROLE_SETTINGS
        origin, texts = _find_texts(flag, given, {} if is_for_another_role else environ)
        try:
            parsed = tuple(
                ignored_value(key, text, has_plugin=has_plugin) or flag.type.parse(text) for text in texts
            )
        except ValueError as error:
            problems.append(f"{origins.get(key, '')}{origin} {error}")
            continue
        if parsed and isinstance(parsed[0], Ignored):
            ignored[origin] = parsed[0].reason
        elif parsed and parsed[0] is not None:
            values[key] = parsed if flag.arity in (Arity.MANY, Arity.REPEATED) else parsed[0]
    return values, ignored


def _build_parser(command: str, summary: str) -> _Parser:
    flags = COMMANDS[command].flags
    positional = " MODEL" if "model" in flags else " PROMPT" if command == "generate" else ""
    parser = _Parser(
        prog=f"tercet {command}",
        usage=f"%(prog)s{positional} [flags]",
        description=summary,
        epilog="Every flag can be set as a variable too: TERCET_<FLAG>, in capitals, with _ for -.",
        allow_abbrev=False,
    )
    if "model" in flags:
        parser.add_argument("positional", nargs="?", metavar="MODEL", help="a name on the hub, or a folder")
    elif command == "generate":
        parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="a question, or text to continue")
    for key, flag in flags.items():
        options = dict(_ARGPARSE_OPTIONS[flag.arity])
        if flag.type.metavar:
            options["metavar"] = flag.type.metavar
        parser.add_argument(*filter(None, (flag.name, flag.short)), dest=key, help=_help(flag), **options)
    return parser


def _help(flag: Flag) -> str:
    if flag.help is None:
        return argparse.SUPPRESS
    default = flag.default_help or flag.default_text
    return (f"{flag.help} (default: {default})" if default else flag.help).replace("%", "%%")


def _spellings(command: str) -> dict[str, Flag]:
    return {spelling: flag for flag in COMMANDS[command].flags.values() for spelling in flag.spellings}


def _explain_unknown(command: str, name: str) -> str:
    owners = [
        owner
        for owner in sorted(COMMANDS)
        if any(flag.help and name in flag.spellings for flag in COMMANDS[owner].flags.values())
    ]
    if owners:
        return f"{name} is not a flag of `tercet {command}`, but of {' and '.join(owners)}"
    spellings = _spellings(command)
    settings = [spelling for spelling, flag in spellings.items() if flag.help]
    nearest = _nearest(name, settings) or _nearest(name, list(spellings))
    return f"{name} is not supported" + (f"; did you mean {' or '.join(nearest)}?" if nearest else "")


def _nearest(name: str, spellings: list[str]) -> list[str]:
    completions = [spelling for spelling in spellings if spelling.startswith(name) and len(name) > 4]
    return completions or difflib.get_close_matches(name, spellings, n=1, cutoff=0.8)


def _take_positional(command: str, given: dict[str, Any], extra: list[str]) -> Iterator[str]:
    """Moves a positional MODEL to given["model"], and yields any problems."""
    if extra:
        hint = "; put quotes round a prompt of several words" if command == "generate" else ""
        yield f"did not expect the argument {extra[0]!r}{hint}"
    if "positional" in given and given.setdefault("model", [given["positional"]]) != [given["positional"]]:
        yield f"the model is given twice: {given['positional']!r} and --model {given['model'][0]!r}"


def _find_texts(flag: Flag, given: Mapping[str, Any], environ: Mapping[str, str]) -> tuple[str, list[str]]:
    """Returns the flag or variable that sets `flag`, and its unparsed items: none if nothing sets it."""
    if flag.key in given:
        value = given[flag.key]
        if flag.arity is Arity.SWITCH:
            return flag.name if value else flag.negation, [str(value)]
        return flag.name, value
    variable = flag.variable if environ.get(flag.variable) else flag.fallback_variable or flag.variable
    text = environ.get(variable, "")
    if flag.name.endswith("-port") and text.startswith("tcp://"):
        logger.warning("%s=%s is Kubernetes' link to a Service, so the default port is used", variable, text)
        text = ""
    return variable, text.split() if flag.arity is Arity.MANY else [text] if text else []


def _warn_of_misspelt_variables(command: str, environ: Mapping[str, str]) -> None:
    # Other TERCET_ variables are not errors: Kubernetes makes many for each Service.
    variables = [flag.variable for flag in COMMANDS[command].flags.values()]
    for name in sorted(environ.keys() - VARIABLES):
        if name.startswith("TERCET_") and (
            near := difflib.get_close_matches(name, variables, n=1, cutoff=0.9)
        ):
            logger.warning("%s sets nothing; did you mean %s?", name, near[0])
