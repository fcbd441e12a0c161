"""Makes users' text safe, and short enough, to go in a refusal."""

_MAX_CHARS = 300  # gRPC carries a refusal in headers, which are small.


def quoted(text: str) -> str:
    return repr(text[:_MAX_CHARS]) + ("..." if len(text) > _MAX_CHARS else "")
