"""Constants that both ends of a step stream must share. Workers compile for these sizes."""

PROTOCOL_VERSION = 3

MAX_SPECULATIVE_TOKENS = 16
MAX_BURST_TOKENS = 64
DEFAULT_MAX_LOGPROBS = 20
MAX_LOGPROB_TOKEN_IDS = 256
MAX_BIAS_ENTRIES = 1024
MAX_STOP_TOKEN_IDS = 128  # The request's own and the model's end tokens, together.
MAX_LORA_RANK = 512
MAX_PROFILE_MS = 30_000

BLOCK_HASH_BYTES = 32
MAX_REPORTED_HASHES = 4096  # In one TierReport.

FINAL_STATE_ID = 2**32 - 1  # Among `hidden_layer_ids`, the hidden state after the model's last norm.

FEATURE_BLOCK_SIZE = 16  # The features in a block of the encoder cache.
LOADED_IMAGES_PER_RANK = 4  # The images that a worker may hold as pixels, for each data-parallel rank.

MAX_IMAGE_PIXELS = 50 * 2**20  # Enough for a photo of 50 megapixels.
MAX_IMAGE_SIDE = 16384
MAX_IMAGE_ASPECT_RATIO = 200
