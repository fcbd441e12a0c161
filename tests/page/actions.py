"""What a user does on the page."""

from playwright.sync_api import expect

MARKUP = '<img src="x" onerror="document.title=1"><script>document.title=1</script><b>&amp;</b>'


def replies(page):
    return page.get_by_role("article", name="Reply")


def start(page, text):
    """Sends a message, and returns its reply as it begins."""
    index = replies(page).count()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return replies(page).nth(index)


def finished(reply):
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def ask(page, text):
    return finished(start(page, text))


def press(page, reply, name):
    """Presses one of a reply's buttons, and returns the new reply to the last message."""
    index = replies(page).count()
    reply.get_by_role("button", name=name).click()
    return finished(replies(page).nth(index))


def set_options(page, **values):
    if page.locator("#options").is_hidden():
        page.get_by_role("button", name="Options").click()
    for name, value in values.items():
        page.locator(f"#options [name={name}]").fill(str(value))


def enter_key(page, key):
    page.get_by_label("API key", exact=True).fill(key)
    page.keyboard.press("Enter")


def figure(page, name):
    """A number in the live view."""
    return page.locator(f"#cell dt:text-is('{name}') + dd")


def open_route(page, method, path):
    route = page.locator(f".route:has(> summary .badge:text-is('{method}') + code:text-is('{path}'))")
    route.locator("> summary").click()
    expect(route.get_by_role("button", name="Send")).to_be_visible()
    return route


def choose_images(page, **files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image", exact=True).click()
    chooser.value.set_files([{"name": k, "mimeType": "image/jpeg", "buffer": v} for k, v in files.items()])
