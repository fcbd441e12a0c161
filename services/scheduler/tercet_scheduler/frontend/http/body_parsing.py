"""Parses a JSON request body, in bounded time and with errors of bounded size."""

import orjson
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tercet_scheduler.errors import invalid
from tercet_scheduler.frontend.http.body_fields import Body
from tercet_scheduler.frontend.http.unused_fields import MAX_UNUSED_FIELDS, UnusedFields

# The parser holds the GIL for as long as it runs, in any thread. Its time goes by the number of
# values that it makes, which the body's size bounds too loosely: `[],` takes three bytes.
MAX_JSON_VALUES = 2**21
MAX_JSON_STRINGS_AND_CONTAINERS = 2**17

_MAX_PROBLEMS_NAMED = 64
_MAX_PATH_CHARS = 100

_PROBLEMS = {
    "missing": "required",
    "model_type": "must be an object",
    "int_parsing_size": "is outside the range of 64 bits (greater_than_equal, less_than_equal)",
}
_RANGE_PROBLEMS = ("greater_than_equal", "less_than_equal")  # vLLM's errors have these names too.


def parse[B: Body](model: type[B], raw: bytearray, unused: UnusedFields) -> B:
    _check_value_count(raw)
    try:
        document = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise invalid("", f"the body is not valid JSON: {error}") from None
    try:
        return model.model_validate(document, context=unused)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_context=False, include_input=False)
    named = [_describe(problem, unused) for problem in problems[:_MAX_PROBLEMS_NAMED]]
    if len(problems) > len(named):
        named.append(f"and {len(problems) - len(named)} more")
    raise invalid(_path(problems[0]), ". ".join(named))


def _check_value_count(raw: bytearray) -> None:
    if len(raw) <= MAX_JSON_STRINGS_AND_CONTAINERS:
        return
    # Without these two escapes, every quote opens or closes a string.
    unescaped = bytes(raw).replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = unescaped.split(b'"', 2 * MAX_JSON_STRINGS_AND_CONTAINERS + 2)
    structure = b"".join(pieces[::2])
    if len(pieces) // 2 + structure.count(b"[") + structure.count(b"{") > MAX_JSON_STRINGS_AND_CONTAINERS:
        raise invalid(
            "", f"the body has more than {MAX_JSON_STRINGS_AND_CONTAINERS} strings, lists and objects"
        )
    if structure.count(b",") >= MAX_JSON_VALUES:
        raise invalid("", f"the body has more than {MAX_JSON_VALUES} values")


def _describe(problem: ErrorDetails, unused: UnusedFields) -> str:
    if problem["type"] != "extra_forbidden":
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        message = _PROBLEMS.get(problem["type"], message)
        if problem["type"] in _RANGE_PROBLEMS:
            message += f" ({problem['type']})"
    elif (name := str(problem["loc"][-1])) in unused.problems:
        message = unused.problems[name]
    else:
        message = f"unknown field, and a body may have only {MAX_UNUSED_FIELDS} of those"
    return f"{path}: {message}" if (path := _path(problem)) else f"the body {message}"


def _path(problem: ErrorDetails) -> str:
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"] if step != "[key]"
    )
    return "".join(steps).removeprefix(".")[:_MAX_PATH_CHARS]
