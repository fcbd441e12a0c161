"""The fixed limits on a request. The context length, queue size and memory budget are settings."""

from tercet_common import protocol

_KIB = 1024
_MIB = 1024 * 1024

MAX_REQUEST_BYTES = 16 * _MIB  # The HTTP and gRPC servers enforce this one.
MAX_LABEL_CHARS = 256  # request_id, cache_salt, a role, and a tool's or an adapter's name.

MAX_PROMPTS = 2048
MAX_N = 128
MAX_PROMPT_CHARS = 4 * _MIB  # One text, or one chat after its template.

# Each choice repeats its prompt, so these three are sums over all the choices of a request.
MAX_TOTAL_PROMPT_TOKENS = 4 * _MIB
MAX_TOTAL_ECHO_CHARS = 16 * _MIB
MAX_TOTAL_PROMPT_LOGPROBS = _MIB  # Alternatives count too.

MAX_TOTAL_RESUMED_TOKENS = 4 * _MIB  # Over all the choices of a request.

MAX_POOLED_INPUTS = 16 * _KIB  # Prompts to embed or classify, or documents to score.
MAX_TOTAL_POOLED_CHARS = 64 * _MIB  # A query and an instruction count once for each input that has them.
MAX_INSTRUCTION_CHARS = 64 * _KIB

MAX_LOGPROB_TOKEN_IDS = protocol.MAX_LOGPROB_TOKEN_IDS
MAX_BIAS_ENTRIES = protocol.MAX_BIAS_ENTRIES
MAX_STOP_TOKEN_IDS = protocol.MAX_STOP_TOKEN_IDS
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARS = 1024
MAX_BAD_WORDS = 128
MAX_BAD_WORD_TOKENS = 1024  # Of all of them together.

MAX_MESSAGES = 16384
MAX_TOOLS = 128
MAX_JSON_CHARS = _MIB  # A tool's parameters, a past call's arguments, or template variables.
MAX_JSON_DEPTH = 64
MAX_GRAMMAR_CHARS = 128 * _KIB  # A schema, regex or grammar; all choices; the schemas of a chat's tools.
MAX_CHOICES = 8192
MAX_COMPILE_SECONDS = 2  # Of processor time, for one grammar.
MAX_VALIDATE_SECONDS = 2  # Of processor time, to check one JSON value against its schema.

MAX_IMAGE_PIXELS = protocol.MAX_IMAGE_PIXELS
MAX_IMAGE_SIDE = protocol.MAX_IMAGE_SIDE
MAX_IMAGE_ASPECT_RATIO = protocol.MAX_IMAGE_ASPECT_RATIO
MAX_TOTAL_IMAGE_PIXELS = 512 * _MIB  # Workers decode them all.
MAX_MEDIA_TOKENS = _MIB  # Of the images and embeddings in one prompt.
MAX_TOTAL_MEDIA_BYTES = 128 * _MIB  # Over all choices, each of which sends them to its worker.

MAX_IMAGE_URLS = 256
MAX_URL_CHARS = 8192
MAX_REDIRECTS = 5
MAX_FETCHED_BYTES = 16 * _MIB  # One image.
MAX_FETCH_SECONDS = 10  # For all the images of a request.

MAX_ADAPTERS = 4096
MAX_TOTAL_ADAPTER_BYTES = 16 * 1024 * _MIB  # The scheduler holds them all.

MAX_DETOKENIZE_TOKENS = _MIB
