"""Chromium on a daemon's Studio. A test fails if its page logs an error, or asks any other server for anything."""

import re
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.protocols.studio.manifests import FILES, MANIFEST
from tests.rest_api.client import Api
from tests.support.daemon import DEADLINE, Daemon, write_manifest
from tests.support.programs import require

OFFLINE = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
UNWANTED_FEATURES = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,"  # each window would spend a second of CPU on its address bar
    # The flag replaces Playwright's own list, so these are from that.
    "AimEnabled,AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,HttpsUpgrades,LensOverlay,"
    "MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,PaintHolding,PreconnectToSearch"
)
MISFITS = """() => [...document.querySelectorAll("button, .button, .icon-button, select, summary, .tabs a, .badge")]
    .filter(it => it.checkVisibility() && !it.closest(".canvas, .skip"))
    .filter(it => {
        const { right, width, height } = it.getBoundingClientRect();
        return (right > innerWidth && !it.closest(".tabs")) || (!it.matches(".badge") && Math.min(width, height) < 44);
    })
    .map(it => it.outerHTML)"""

expect.set_options(timeout=DEADLINE * 1000)


@pytest.fixture(scope="package")
def daemon(tmp_path_factory, upstream):
    config = write_manifest(tmp_path_factory.mktemp("studio"), MANIFEST, FILES)
    with Daemon(config, "--protocol", "studio", "--protocol", "openai") as daemon:
        yield daemon


@pytest.fixture(scope="package")
def api(daemon):
    with closing(Api(daemon)) as api:
        yield api


def launch_chromium():
    chromium = require("chromium", "the tests of Studio drive it")
    with sync_playwright() as playwright:
        flags = [*OFFLINE.split(), "--disable-sync", f"--disable-features={UNWANTED_FEATURES}"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser
        browser.close()


@pytest.fixture(scope="package")  # no longer: Playwright holds this thread's event loop, which async tests need back
def browser():
    yield from launch_chromium()


def open_window(browser, **options):
    context = browser.new_context(reduced_motion="reduce", **options)  # animations cost CPU
    context.set_default_timeout(DEADLINE * 1000)
    return context.new_page()


@pytest.fixture(scope="package")
def window(browser):
    """Shared, because opening one costs more than most tests do."""
    return open_window(browser)


@pytest.fixture
def visit(browser, window):
    """`visit(daemon, "/inbox")` gives a page. `allow` is a pattern for the errors that the test brings about."""
    pages, faults = [], []

    with ExitStack() as cleanup:

        def visit(daemon, path="", *, allow="$^", **options):
            page = open_window(browser, **options) if options or window in pages else window
            pages.append(page)
            cleanup.callback(tidy if page is window else lambda page: page.context.close(), page)

            def logged(message):
                if message.type == "error" and not re.search(allow, message.text):
                    faults.append(f"{message.text} at {message.location['url']}")

            def asked(request):
                if not request.url.startswith((f"{daemon.url}/", "data:")):
                    faults.append(f"asked for {request.url}")

            listeners = {"console": logged, "request": asked, "pageerror": lambda error: faults.append(error.stack)}
            for event, listener in listeners.items():
                page.on(event, listener)
                cleanup.callback(page.remove_listener, event, listener)
            page.goto(f"{daemon.url}/studio/#{path}")
            return page

        yield visit
        found = list(faults)
    assert found == []


def sign_in(page, key):
    page.get_by_label("API key or token").fill(key)
    page.keyboard.press("Enter")
    return page


def say(page, text, *, steers=False):
    """Unless it `steers`, wait until the page knows that the last run is over, which is after its text has come."""
    expect(page.get_by_placeholder("Add to your request while it runs")).to_have_count(int(steers))
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def go(page, path):
    """Go to another page without loading Studio again."""
    page.evaluate("path => { location.hash = path }", path)


def open_afresh(page, path):
    """Like `go`, but it waits until nothing of the last page is left and this one has loaded."""
    expect(page.locator(".shell")).to_be_visible()  # a sign-in loads the document again
    go(page, "/nowhere")
    expect(page.get_by_text("There is no such page")).to_be_visible()
    go(page, path)
    expect(page.get_by_text("There is no such page")).to_be_hidden()
    expect(page.locator(".loading, .graph:empty")).to_have_count(0)
    return page


def expect_to_fit_a_phone(page):
    expect(page.locator(".problem")).to_have_count(0)
    widths = page.evaluate("[...document.querySelectorAll('html, main, .scroller')].map(it => it.scrollWidth)")
    assert (max(widths) <= page.viewport_size["width"], page.evaluate(MISFITS)) == (True, []), page.url


def step(page, name):
    return page.locator(f'[data-step="{name}"]')


def tidy(page):
    page.evaluate("localStorage.clear()")
    page.goto("about:blank")
    page.context.clear_cookies()
