"""Finds a schema that recurses with no way out, which llguidance would follow until `max_tokens`."""

from typing import Any
from urllib.parse import unquote

_MAX_ROUNDS = 64  # Each round settles one more link in a chain of references.


def has_finite_instance(root: dict[str, Any]) -> bool:
    """Errs towards True, and leaves what is malformed for the compiler to report."""
    endless: dict[str, Any] = {"#": root}  # References not yet known to have a way out, and their targets.
    seen = {"#"}

    def ends(schema: Any) -> bool:
        if not isinstance(schema, dict):
            return True
        if isinstance(reference := schema.get("$ref"), str):
            if reference not in seen:
                seen.add(reference)
                endless[reference] = _target(root, reference)
            if reference in endless:
                return False
        alternatives = _get(schema, "anyOf", list) or _get(schema, "oneOf", list) or [True]
        return all(map(ends, _needed_parts(schema))) and any(map(ends, alternatives))

    for _ in range(_MAX_ROUNDS):
        before = len(seen), len(endless)
        for reference, target in list(endless.items()):
            if ends(target):
                del endless[reference]
        if "#" not in endless:
            return True
        if (len(seen), len(endless)) == before:
            return False
    return True


def _needed_parts(schema: dict[str, Any]) -> list[Any]:
    """The schemas that some part of every instance has to satisfy."""
    parts = list(_get(schema, "allOf", list))
    if schema.get("type") == "object":
        properties = _get(schema, "properties", dict)
        names = {name for name in _get(schema, "required", list) if isinstance(name, str)}
        parts += [properties.get(name) for name in names]
    elif schema.get("type") == "array" and schema.get("minItems"):
        parts += _get(schema, "prefixItems", list)[:1] or [schema.get("items")]
    return parts


def _get[T](schema: dict[str, Any], keyword: str, kind: type[T]) -> T:
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def _target(root: dict[str, Any], reference: str) -> Any:
    if not reference.startswith("#/"):
        return None
    target: Any = root
    for key in unquote(reference).split("/")[1:]:
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
