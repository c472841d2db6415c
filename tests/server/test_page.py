"""The chat page works in headless Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from tests.support.prompts import saying
from tests.support.serving import start_server

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> **a** &amp; '


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    # On macOS and Windows it is not on the path, but Playwright knows where Chrome is installed.
    where = {"executable_path": path} if path else {"channel": "chrome"}
    with sync_playwright() as playwright:
        try:
            launched = playwright.chromium.launch(**where, args=["--disable-gpu", "--disable-quic"])
        except Error:
            if path or os.environ.get("CI"):
                raise
            pytest.skip("Chromium is not installed")
        yield launched


@pytest.fixture
def page(browser):
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    expect.set_options(timeout=30_000)
    yield page
    page.close()
    assert not problems


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_streams_as_text_with_its_speed_and_coloured_drafts(page, server):
    requests = []
    page.on("request", lambda request: requests.append(request))
    # The real server answers, but a grammar chooses the model's words.
    words = {"grammar": saying(f"<think><b>Hm</b></think>{MARKUP * 2}")}
    page.route(
        "**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | words)
    )
    page.goto(server.url)
    expect(page.locator("#model")).to_contain_text("org/tiny")
    for turn, text in enumerate((MARKUP, "More")):
        send(page, text)
        expect(page.locator(".content").nth(turn)).to_have_text(MARKUP * 2)
        expect(page.locator("#send")).to_have_text("Send")

    assert [each["content"] for each in requests[-1].post_data_json["messages"]] == [
        MARKUP,
        MARKUP * 2,
        "More",
    ]
    assert page.locator("details div").first.text_content() == "<b>Hm</b>"
    assert (page.locator("main :is(img, script, b)").count(), page.evaluate("window.ran")) == (0, None)
    assert all(request.url.startswith(server.url) for request in requests)
    expect(page.locator("#speedup")).to_have_text(re.compile(r"^\d+\.\d\d"))
    drafted, clear = page.locator(".drafted").first, "rgba(0, 0, 0, 0)"
    expect(drafted).to_have_css("background-color", clear)
    page.get_by_role("switch").check()
    expect(drafted).not_to_have_css("background-color", clear)
    page.get_by_text("New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_a_key_is_asked_for_and_stop_frees_the_slot(page, tiny):
    with start_server("-m", tiny.target, "-t", 1, "-c", 50_000, "--api-key", "open") as server:
        page.goto(server.url)
        send(page, "Hi")
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        expect(page.get_by_label("Message")).to_have_value("Hi")
        page.get_by_label("API key").fill("open")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#rate")).to_contain_text("estimated speed-up")  # The answer is still running.
        page.get_by_role("button", name="Stop").dispatch_event("click")
        expect(page.locator("#send")).to_have_text("Send")
        expect(page.get_by_role("alert")).to_be_hidden()
        for _ in range(600):
            if "Cancelled" in server.log.read_text():
                break
            page.wait_for_timeout(50)
        assert "Cancelled" in server.log.read_text()
    send(page, "Still there?")
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
