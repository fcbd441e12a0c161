"""Rewrites the proto field paths in an error as the HTTP API spells them."""

import re
from collections.abc import Mapping

from tercet_scheduler.errors import RequestError

_PATH_IN_A_PROMPT = r"prompts?(?:\[\d+\])?\.(?:text|token_ids|chat|prompt_embeds)(?:\.\w+|\[\d+\])*"

# Applied in order. A chat's fields, and a pooling request's options, are at the top of an HTTP body.
_CHAT_PATHS = [
    (r"^prompts?(\[0\])?\.chat\.", ""),
    (r"^(tools\[\d+\])\.(?=name|description|parameters)", r"\1.function."),
    (r"^(messages\[\d+\])\.parts(?=\[)", r"\1.content"),
    (r"^prompt_token_ids\b", "kv_transfer_params.prompt_token_ids"),
    (r"^options\.", ""),
    (r"^tool_name$", "tool_choice.function.name"),
    (r"_json$", ""),
]

# The field of a body that each proto field came from, where their names differ. A name that ends in `[]` is
# of a list whose items match the proto's. A key may also name one item, such as "tools[2]".
type FieldPaths = Mapping[str, str]


def with_http_names(error: RequestError, renamed: FieldPaths) -> RequestError:
    """Return the error with HTTP's field names."""
    if not error.field:
        return error
    # A message opens with the field at fault, and may go on to mention these others.
    mention = rf"^{re.escape(error.field)}(?= )|{_PATH_IN_A_PROMPT}|\bmax_tokens\b"
    message = re.sub(mention, lambda path: _http_path(path[0], renamed), error.message)
    return RequestError(error.reason, message, _http_path(error.field, renamed), error.code)


def _http_path(path: str, renamed: FieldPaths) -> str:
    for pattern, replacement in _CHAT_PATHS:
        path = re.sub(pattern, replacement, path)
    name, bracket, index = path.partition(".")[0].partition("[")
    if index and name + bracket + index in renamed:
        return renamed[name + bracket + index]
    return renamed[name].replace("[]", bracket + index) if name in renamed else path
