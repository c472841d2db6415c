"""The page renders Markdown safely, and marks the characters that were drafted."""

import html
import random
import re

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import Error

# This draws each answer, and returns its HTML with the letter "a" changed to "b" wherever it is marked.
RENDER = """async (answers) => {
  const { renderMarkdown } = await import("/page/markdown.js");
  return answers.map((pieces) => {
    const holder = document.getElementById("turns").appendChild(document.createElement("div"));
    holder.append(renderMarkdown(pieces));
    holder.querySelectorAll(".code > div").forEach((bar) => bar.remove());
    for (const span of holder.querySelectorAll(".drafted")) {
      span.replaceWith(span.textContent.replaceAll("a", "b"));
    }
    return holder.innerHTML;
  });
}"""
# All their text is the letter "a", so that a mark that is out of place can only be found by its position.
FRAGMENTS = [
    *("a", "aa", " a", "a ", " ", "\t", "\n", "\n\n", "\r\n", "  \n", "*", "**", "_", "~~", "`", "``"),
    *("\n- ", "\n  - ", "\n1. ", "\n> ", "\n# ", "\n    ", "\n```\n", "\n```aa\n", "\n---\n", "\\*"),
    *("[", "]", "](http://aa 'a')", "[a*a*](http://a/a)", "<http://aa>", "\n\n|a|aa|\n|-|-:|\n|a\\|a|"),
    *("😀", "\0", "&#38;", "|"),
]


@pytest.fixture
def render(page, server):
    page.goto(server.url)
    return lambda answers: page.evaluate(RENDER, answers)


def undrafted(*texts):
    return [[{"text": text, "drafted": False}] for text in texts]


def letters(markup):
    return re.sub("[^ab]", "", html.unescape(re.sub("<[^>]*>", "", markup)))


def test_markdown_becomes_the_expected_elements(render):
    cases = {
        "## *x* **y** ~~z~~ `<i>`": "<h2><em>x</em> <strong>y</strong> <s>z</s> <code>&lt;i&gt;</code></h2>",
        "x\ny &lt; \\*": "<p>x<br>y &lt; *</p>",
        "3. x\n   - y": '<ol start="3"><li>x<ul><li>y</li></ul></li></ol>',
        "> x\n\n---": "<blockquote><p>x</p></blockquote><hr>",
        "```c\n*x*\n  y": '<div class="code"><pre><code>*x*\n  y</code></pre></div>',
        "```": '<div class="code"><pre><code></code></pre></div>',
        "[1]: http://chat.test": "<p>[1]: http://chat.test</p>",
        "|x|\n|-:|": '<div class="table"><table><thead><tr><th style="text-align: right;">x</th></tr></thead>'
        "</table></div>",
    }
    assert render(undrafted(*cases)) == list(cases.values())


def test_no_answer_becomes_markup_or_fetches_anything(render, page, server):
    requests, leak = [], f"{server.url}/leak"
    page.on("request", lambda request: "leak" in request.url and requests.append(request.url))
    inert = [
        f'<img src="{leak}" onerror="window.ran=1">',
        f'<link rel="prefetch" href="{leak}"><iframe src="{leak}"></iframe><style>* {{ color: red }}</style>',
        "[x](javascript:window.ran=1) [x](JaVa&#x53;cript:1) <javascript:1> [x](data:text/html,x)",
        "![x](data:image/png;base64,AAAA) ![x](/leak) [x](//leak) [x](file:///leak) ![]()",
    ]
    assert [re.findall(r"<(\w+)", each) for each in render(undrafted(*inert))] == [["p"]] * len(inert)
    render(undrafted(f"![*x*]({leak}) ![]({leak})", f"""[y]({leak} '" onclick="window.ran=1')"""))
    links = page.locator("#turns a").evaluate_all("(all) => all.map((a) => [a.href, a.rel, a.onclick])")
    assert links == [[leak, "noopener noreferrer", None]] * 3
    render(
        undrafted('```"><script>window.ran=1</script>\nx', "*" * 20_000 + "x" + "*" * 20_000, ">" * 20_000)
    )
    assert page.locator("#turns strong").count() < 20
    assert (page.locator("#turns :is(img, script)").count(), page.evaluate("window.ran")) == (0, None)
    assert requests == []
    with pytest.raises(Error, match="TrustedHTML"):  # The policy would stop a slip in the page's own code.
        page.evaluate("document.body.innerHTML = '<b>'")


def test_the_marked_characters_are_those_that_were_drafted(render):
    """The reference is markdown-it-py's rendering of the same text, with its drafted letters changed."""
    chance, reference = random.Random(0), MarkdownIt("js-default").disable("reference")
    texts = ["".join(chance.choices(FRAGMENTS, k=chance.randint(1, 25))) for _ in range(300)]
    answers = [[{"text": each, "drafted": chance.random() < 0.5} for each in text] for text in texts]
    for text, pieces, shown in zip(texts, answers, render(answers), strict=True):
        changed = "".join("b" if each == {"text": "a", "drafted": True} else each["text"] for each in pieces)
        assert letters(shown) == letters(reference.render(changed)), text
