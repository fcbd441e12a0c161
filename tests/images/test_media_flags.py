"""The flags about images take vLLM's values."""

import pytest

from tercet_cli.errors import UsageError
from tercet_cli.flags.reader import read_values


def read(*arguments):
    return read_values("serve", "", ["model", *arguments], {})


@pytest.mark.parametrize(
    ("text", "count"),
    [('{"image": 0}', 0), ('{"image": {"count": 2, "width": 512}, "video": 0}', 2), ('{"audio": 0}', 999)],
)
def test_the_limit_of_images(text, count):
    assert read("--limit-mm-per-prompt", text)["limit_mm_per_prompt"] == count


def test_domains_are_spelled_as_a_url_s_host_is():
    values = read("--allowed-media-domains", "Images.Example", "127.0.0.1", "[::1]")
    assert values["allowed_media_domains"] == ("images.example", "127.0.0.1", "::1")


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("--limit-mm-per-prompt", '{"video": 1}', "allows video"),
        ("--limit-mm-per-prompt", '{"images": 1}', "has 'images'"),
        ("--limit-mm-per-prompt", '{"image": true}', "a count from 0"),
        ("--mm-processor-kwargs", "max_pixels=1", "a JSON object"),
        ("--allowed-media-domains", "https://images.example", "no scheme"),
        ("--allowed-media-domains", "*.example", "no scheme, port or"),
    ],
)
def test_bad_values_are_refused(flag, text, cause):
    with pytest.raises(UsageError, match=cause):
        read(flag, text)
