"""The comparison of first tokens, against servers that only count."""

import pytest

from benchmarks import images
from tests.benchmarks.fake_server import fake_server
from tests.support.vision_models import vision_checkpoint


@pytest.mark.slow
async def test_each_server_gets_the_same_new_pictures_twice_and_other_tiles_fail_the_run(tmp_path):
    folder, own, peers = vision_checkpoint(tmp_path, "llava"), [], []
    with fake_server(own) as tercet, fake_server(peers) as peer:
        peer.usage_errors["prompt_tokens"] = 1
        report = await images.compare_images(
            {"own": tercet.url, "peer": peer.url}, folder, "float32", (40, 24), 3, 0
        )
    assert [each["messages"] for each in own[1:]] == [each["messages"] for each in peers[1:]]
    pictures = [each["messages"][0]["content"][0]["image_url"]["url"] for each in own[1:]]
    assert pictures[::2] == pictures[1::2]
    assert len(set(pictures)) == 3
    assert [row[0] for row in report.rows] == ["own", "peer", "transformers"]
    assert report.failures[0] == "peer counted 2 prompt tokens and own 1, so their tiles differ"


def test_the_ratios_are_to_the_best_peer_and_to_the_first_question():
    seconds = {
        "own": {"new picture": [4, 5, 9], "second question": [0.1, 0.25, 3]},
        "slow": {"new picture": [20, 20, 20], "second question": [1, 1, 1]},
        "fast": {"new picture": [1, 7.5, 8]},
    }
    report = images._report(seconds, {"own": 600, "slow": 590, "fast": 600}, (8, 8), 3)
    assert (report.figures["to_best_peer"], report.figures["second_question_share"]) == (1.5, 0.05)
    assert not report.failures
