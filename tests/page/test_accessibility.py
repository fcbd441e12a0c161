"""Both pages in Chromium: with the keyboard alone, at a phone's width, and under axe's rules."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.page.actions import ask, choose_images, finished, open_route, press, replies, set_options
from tests.support.tiny_processors import image_file, picture

pytestmark = pytest.mark.slow

PHONE = {"viewport": {"width": 320, "height": 640}, "has_touch": True}
# The page and the parts of it that scroll, if any is wider than its box.
TOO_WIDE = """[...document.querySelectorAll('html, #transcript, #options, #cell')]
    .filter(node => node.scrollWidth > node.clientWidth).map(node => node.id || node.tagName)"""


def check(page):
    results = Axe().run(page, options={"resultTypes": ["violations"], "preload": False})
    assert not results.violations_count, results.generate_report()
    assert page.evaluate(TOO_WIDE) == []


def tab_to(page, target, key="Tab"):
    for _ in range(30):
        page.keyboard.press(key)
        if target.evaluate("node => node === document.activeElement"):
            return
    pytest.fail(f"{key} never reaches {target}")


def test_the_keyboard_alone_sends_sets_options_and_repeats(fake, visit):
    fake.say("Hello")
    page = visit(fake.http_url)
    message = page.get_by_label("Message", exact=True)
    expect(message).to_be_focused()
    tab_to(page, page.get_by_role("button", name="Options"))
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_label("Seed"))
    page.keyboard.type("42")
    tab_to(page, message)
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(finished(replies(page)).locator(".seed")).to_have_text("42")
    assert page.locator(".prompt").inner_text() == "a\nb"
    expect(page.locator("#announcer")).to_have_text("Hello")

    tab_to(page, page.get_by_role("button", name="Repeat"), "Shift+Tab")
    page.keyboard.press("Space")
    expect(replies(page).nth(1)).to_contain_text("identical")
    expect(message).to_be_focused()


@pytest.mark.parametrize(("scheme", "device"), [("light", {}), ("dark", PHONE)], ids=["light", "dark-phone"])
def test_nothing_overflows_or_breaks_a_rule_of_axe(fake, visit, scheme, device):
    fake.say(f"<think>Hmm.</think>{'long' * 40}")
    page = visit(fake.http_url, color_scheme=scheme, **device)
    background = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/g).map(Number)")
    assert (max(background) < 64) == (scheme == "dark")
    press(page, ask(page, "wide" * 40), "Repeat")
    set_options(page, top_p=7)
    choose_images(page, sent=image_file(picture(900, 50)))
    ask(page, "An error")
    choose_images(page, waiting=image_file(picture(900, 50)), notes=b"no image")
    expect(page.locator("#attachment-error")).to_be_visible()
    expect(page.locator("#state")).to_have_text("Ready")
    check(page)

    if device:
        expect(page.get_by_role("region", name="Workers")).to_be_hidden()
        page.get_by_role("link", name="Cell").tap()
        expect(page.get_by_role("region", name="Workers")).to_be_in_viewport()
        check(page)
        page.get_by_role("link", name="Chat").tap()
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport()

    page.get_by_role("link", name="API").click()
    open_route(page, "POST", "/tokenize")
    check(page)
