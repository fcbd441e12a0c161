"""Attaching images to a message, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.page.actions import ask, choose_images
from tests.support.image_samples import SAMPLES
from tests.support.media_front import files_of, media_front

pytestmark = pytest.mark.slow

_GIVE_FILE = """([type, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], type, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  const event = type === "paste" ? new ClipboardEvent(type, options) : new DragEvent(type, options);
  document.getElementById("message").dispatchEvent(event);
}"""


def test_images_are_chosen_pasted_dropped_shown_and_sent_with_later_turns(visit, tmp_path):
    files = [SAMPLES["jpeg turned 6"], SAMPLES["grey"], SAMPLES["palette"]]
    with media_front(tmp_path) as front:
        page = visit(front.http_url)
        choose_images(page, photo=files[0], unwanted=SAMPLES["jpeg"], notes=b"no image")
        expect(page.locator("#attachment-error")).to_have_text("notes cannot be read as an image.")
        page.get_by_role("button", name="Remove unwanted").click()
        page.evaluate(_GIVE_FILE, ["paste", list(files[1])])
        expect(ask(page, "What are these?")).to_contain_text("Hello")
        assert files_of(front.last_request) == files[:2]
        photo = page.locator("#turns").get_by_role("img", name="photo")
        assert photo.evaluate("canvas => [canvas.width, canvas.height]") == [30, 50]
        expect(page.locator("#attachments")).to_be_hidden()

        page.evaluate(_GIVE_FILE, ["drop", list(files[2])])
        ask(page, "")
        assert files_of(front.last_request) == files


def test_a_text_model_s_refusal_is_shown_and_does_not_spoil_the_chat(fake, visit):
    fake.say("Hello")
    page = visit(fake.http_url)
    choose_images(page, photo=SAMPLES["jpeg"])
    expect(ask(page, "What is it?")).to_contain_text("this cell takes only text")
    expect(ask(page, "Hi")).to_contain_text("Hello")
