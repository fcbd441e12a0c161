import pytest

from tests.support import tiny_tokenizers
from tests.support.checkpoints import tiny_checkpoint
from tests.support.haste import one_torch_thread  # noqa: F401


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A random Llama with a tokenizer and a chat template."""
    folder = tmp_path_factory.mktemp("target")
    vocab_size = tiny_tokenizers.byte_level().get_vocab_size()
    tiny_checkpoint(folder, "llama", vocab_size=vocab_size, num_hidden_layers=7)
    tiny_tokenizers.write_folder(folder, tokenizer_class="PreTrainedTokenizerFast")
    return folder
