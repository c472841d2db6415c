"""The chat page works in headless Chromium, against a real server whose words a grammar chooses."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support.chat_page import ENDLESS, OTHER_MACHINE, ChatPage, says
from tests.support.serving import start_server

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> '
DISTANCE_FROM_END = "log.scrollHeight - log.scrollTop - log.clientHeight"


@pytest.fixture(scope="module")
def roomy(tiny):
    """Gives a server whose context is so long that an endless answer outlasts a test."""
    with start_server("-m", tiny.target, "-t", 1, "-c", 50_000, "--allow-host", OTHER_MACHINE) as running:
        yield running


def wait_until(page, condition):
    """Playwright's own `wait_for_function` needs `eval`, which the page's policy forbids."""
    for _ in range(600):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(50)
    pytest.fail(f"This never held: {condition}")


def test_a_chat_shows_its_reasoning_speed_and_drafts_and_survives_a_reload(page, server):
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    chat = ChatPage(page, server.url)
    expect(page.locator("#model")).to_contain_text("org/tiny")
    answer = f"{MARKUP * 2}**bold**"
    for question in (f"{MARKUP}**a**", "More"):
        chat.ask(question, says(f"<think><b>Hm</b> *so*</think>{answer}"))
    assert chat.sent[-1] == [f"{MARKUP}**a**", answer, "More"]
    drafted, clear = page.locator(".drafted").first, "rgba(0, 0, 0, 0)"
    expect(drafted).to_have_css("background-color", clear)
    page.get_by_role("switch").check()
    page.get_by_text("Reasoning").first.click()
    chat.box.fill("Half a\nthought")
    before = page.locator("body").inner_html()

    page.reload()
    expect(page.locator("#model")).to_contain_text("org/tiny")
    assert page.locator("body").inner_html() == before
    expect(chat.box).to_have_value("Half a\nthought")
    expect(page.locator(".user")).to_have_text([f"{MARKUP}**a**", "More"])
    expect(page.locator(".content")).to_have_text([f"{MARKUP * 2}bold"] * 2)
    expect(page.locator(".reasoning")).to_have_text(["<b>Hm</b> so"] * 2)
    assert [each.is_visible() for each in page.locator(".reasoning").all()] == [False, True]
    expect(page.locator("#speedup")).to_have_text(re.compile(r"^\d+\.\d\d"))
    expect(chat.button("Retry")).to_have_count(0)
    assert (page.locator("main :is(img, script, b)").count(), page.evaluate("window.ran")) == (0, None)
    assert all(address.startswith(server.url) for address in addresses)
    expect(drafted).not_to_have_css("background-color", clear)
    page.emulate_media(forced_colors="active")
    expect(drafted).to_have_css("text-decoration-line", "underline")
    chat.ask("Again", says("Yes"))
    assert chat.sent[-1][1:] == [answer, "More", answer, "Again"]


def test_the_oldest_turns_are_dropped_when_the_context_is_full(page, server):
    chat = ChatPage(page, server.url)
    chat.ask("First", says("One"))
    chat.ask("Second " + "x" * 800, ENDLESS | {"max_tokens": 5})
    expect(page.locator(".ending").last).to_contain_text("length limit")
    assert len(chat.sent) == 2  # That limit was not the context's, so nothing was dropped.

    chat.ask("y" * 2000, says("No"))  # Dropping cannot make this fit, so it changes nothing.
    expect(page.get_by_role("alert")).to_contain_text("Shorten it")
    expect(chat.box).to_have_value("y" * 2000)
    expect(page.locator(".dropped:visible")).to_have_count(0)

    chat.ask("z" * 300, says("Three"))
    expect(page.locator(".dropped").last).to_contain_text("the 2 oldest turns were dropped")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.reload()
    count = len(chat.sent)
    chat.ask("hi", says("Four"))
    assert chat.sent[count:] == [["z" * 300, "Three", "hi"]]
    expect(page.locator(".user")).to_have_count(4)
    expect(page.locator(".dropped:visible")).to_have_count(1)


@pytest.mark.parametrize("opening", ["", "<think>"], ids=["content", "reasoning"])
def test_an_answer_that_fills_the_context_goes_on(page, server, opening):
    chat, filler = ChatPage(page, server.url), {"grammar": f'root ::= "{opening}" "a"{{2000}}'}
    chat.ask("x" * 880, says("One"))
    chat.ask("Next", lambda body: filler if body["messages"][0]["content"] != "Next" else says(" end"))
    cut = chat.sent[-1][1:]
    assert [bool(re.fullmatch("a+", text)) for text in cut] == ([] if opening else [True])
    expect(page.locator(".content").last).to_have_text("".join(cut) + " end")
    expect(page.locator(".dropped").last).to_contain_text("the oldest turn was dropped")
    expect(page.locator(".ending:visible, details:visible")).to_have_count(0)


@pytest.mark.slow
def test_a_double_click_is_one_action_and_a_stopped_answer_can_be_retried(page, roomy):
    chat = ChatPage(page, roomy.url)
    chat.fields = ENDLESS
    chat.box.fill("Hi")
    chat.button("Send").dblclick(delay=30)
    expect(page.locator(".content")).to_contain_text("word")
    chat.box.fill("Not yet")
    chat.button("Stop").dblclick(delay=30)
    expect(page.locator(".ending")).to_have_text("You stopped this answer.")
    roomy.wait_for(processing=0)

    chat.fields = says("Done")
    chat.button("Retry").click()
    expect(page.locator(".content")).to_have_text("Done")
    expect(page.locator(".ending")).to_be_hidden()
    expect(chat.box).to_have_value("Not yet")
    assert chat.sent == [["Hi"], ["Hi"]]


@pytest.mark.slow
def test_a_reload_or_new_chat_during_an_answer_loses_nothing(page, roomy):
    chat = ChatPage(page, roomy.url)
    chat.start_endless_answer()
    page.reload()
    expect(page.locator(".content")).to_contain_text("word")
    expect(page.locator(".ending")).to_contain_text("cut off")

    chat.button("Retry").click()
    expect(page.locator("#rate")).to_contain_text("estimated speed-up")
    chat.button("New chat").click()
    roomy.wait_for(processing=0)
    page.wait_for_timeout(300)  # A drawing that was already due must not bring the speed back.
    expect(page.locator("#speedup, #rate")).to_have_text(["", ""])
    expect(page.locator("article")).to_have_count(0)
    chat.button("New chat").click()
    page.reload()
    chat.button("Undo").click()
    expect(page.locator(".content")).to_contain_text("word")
    expect(page.locator(".ending")).to_contain_text("stopped")
    chat.button("New chat").click()
    chat.ask("Afresh", says("Yes"))
    assert chat.sent[-1] == ["Afresh"]


@pytest.mark.slow
def test_a_small_phone_follows_the_answer_until_the_reader_scrolls_up(page, roomy):
    page.set_viewport_size({"width": 320, "height": 568})
    chat = ChatPage(page, roomy.url)
    chat.start_endless_answer()
    wait_until(page, "log.scrollTop > 200")
    chat.box.fill("A long draft\n" * 40)
    height = page.evaluate("log.scrollHeight")
    wait_until(page, f"log.scrollHeight > {height} + 200 && {DISTANCE_FROM_END} < 4")
    assert page.evaluate("log.clientHeight") > 568 / 2
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    page.evaluate("getSelection().selectAllChildren(document.querySelector('.content p'))")
    page.locator("#log").hover()
    page.mouse.wheel(0, -150)
    wait_until(page, f"{DISTANCE_FROM_END} > 400")
    assert page.evaluate("getSelection().toString()").strip() == "word"


@pytest.mark.parametrize("host", ["127.0.0.1", OTHER_MACHINE])
@pytest.mark.slow
def test_code_and_answers_are_copied(page, roomy, host):
    chat, code = ChatPage(page, f"http://{host}:{roomy.port}"), f"if a < b:\n\tgo('{host}')"
    assert page.evaluate("isSecureContext") == (host != OTHER_MACHINE)
    answer = f"Try:\n```py\n{code}\n```"
    chat.ask("Code", says(answer))
    for name, text in (("Copy", code), ("Copy answer", answer)):
        button = chat.button(name).element_handle()
        button.click()
        wait_until(page, f"document.querySelector('.{button.get_attribute('class')}').innerText == 'Copied'")
        chat.box.fill("")
        chat.box.press("ControlOrMeta+v")
        expect(chat.box).to_have_value(text)


def test_the_page_works_and_warns_when_storage_is_blocked(page, server):
    page.add_init_script(
        "for (const name of ['localStorage', 'sessionStorage'])"
        "  Object.defineProperty(window, name, { get() { throw new DOMException('', 'SecurityError'); } });"
    )
    ChatPage(page, server.url).ask("Hi", says("Yes"))
    expect(page.locator(".content")).to_have_text("Yes")
    expect(page.get_by_text("a reload would lose this chat")).to_be_visible()


@pytest.mark.slow
def test_a_key_is_asked_for_and_a_killed_server_leaves_a_marked_answer(page, tiny):
    with start_server("-m", tiny.target, "-t", 1, "-c", 50_000, "--api-key", "open") as server:
        assert [server.call(f"/page/{name}")[0] for name in ("main.js", "../app.py")] == [200, 404]
        chat, key = ChatPage(page, server.url), page.get_by_label("API key")
        expect(key).to_be_focused()
        chat.ask("Hi", {})
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        expect(chat.box).to_have_value("Hi")
        expect(key).to_be_focused()
        for typed, role, reply in (("shut", "alert", "is wrong"), ("open", "status", "was accepted")):
            page.keyboard.type(f"{typed}\n")
            expect(page.get_by_role(role)).to_contain_text(reply)
        expect(chat.box).to_be_focused()
        page.reload()
        chat.start_endless_answer()
    expect(page.locator(".ending")).to_contain_text("cut off")
    expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
    chat.button("Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    expect(page.locator(".content")).to_contain_text("word")  # A retry that fails keeps the old answer.
    expect(chat.button("Retry")).to_be_visible()


def test_the_chosen_model_answers_and_the_choice_survives_a_reload(page, tiny, tmp_path):
    for name in ("first", "second & third"):
        shutil.copy(tiny.target, tmp_path / f"{name}.gguf")
    with start_server("--models-dir", tmp_path, "-t", 1, "-c", 256) as server:
        chat = ChatPage(page, server.url)
        page.get_by_label("Model").select_option(name)
        page.reload()
        expect(page.get_by_label("Model")).to_have_value(name)
        chat.ask("Hi", says("Hello"))
        expect(page.locator(".content")).to_have_text("Hello")
        assert [each["name"] for each in server.call("/api/ps")[1]["models"]] == [name]
