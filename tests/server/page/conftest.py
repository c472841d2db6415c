"""Fixtures that open the chat page in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from tests.support.chat_page import OTHER_MACHINE


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    # On macOS and Windows it is not on the path, but Playwright knows where Chrome is installed.
    where = {"executable_path": path} if path else {"channel": "chrome"}
    # No other name resolves, so the page is tested as it would be with no network.
    names = f"--host-resolver-rules=MAP {OTHER_MACHINE} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        try:
            launched = playwright.chromium.launch(
                **where, args=["--disable-gpu", "--disable-quic", "--no-proxy-server", names]
            )
        except Error:
            if path or os.environ.get("CI"):
                raise
            pytest.skip("Chromium is not installed")
        yield launched


@pytest.fixture
def page(browser):
    """Gives a tab with storage of its own. An uncaught error, or a breach of the policy, fails the test."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    expect.set_options(timeout=30_000)
    yield page
    page.close()
    assert not problems
