import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium, or else the one from `playwright install chromium`."""
    expect.set_options(timeout=60_000)
    with sync_playwright() as driver:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = driver.chromium.launch(executable_path=path, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A test also fails if its page throws an error, or asks for anything from another machine."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 800}), []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(("http://127.0.0.1:", "file:", "blob:")), refuse)
    page.on("pageerror", lambda error: faults.append(error))
    yield page
    page.close()
    assert not faults
