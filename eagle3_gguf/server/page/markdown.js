// Turns Markdown into elements. markdown-it only parses: the elements are built here from its tokens, so no string
// is ever read as HTML. HTML in the source stays text, and an image becomes a link, so that nothing is fetched.

import { DraftCursor, appendText, blockFlags, lineCursors } from "./drafts.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

const MAX_INLINE_DEPTH = 16;  // Thousands of asterisks would nest deeply enough to crash the tab.

// Link definitions are off, as they would hide such a line as "[1]: https://example.org" in a list of sources.
// Joining text would lose how an entity or an escape was spelled.
const parser = new MarkdownIt({ html: false }).disable(["reference", "text_join"]);
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.normalizeLinkText = (text) => text;
// This rule matches nothing. It notes where the last token ended, which lets a cursor skip a link's address.
parser.inline.ruler.before("text", "note_end", (state, silent) => {
  if (!silent && state.tokens.length) state.tokens.at(-1).end ??= state.pos;
  return false;
});

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function addLink(parent, href) {
  return add(parent, "a", { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

function addCodeBlock(parent, token, lines) {
  const block = add(parent, "div", { className: "code" }), bar = add(block, "div");
  add(bar, "small", { textContent: token.info.trim().split(/\s/)[0] });
  add(bar, "button", { type: "button", className: "copy-code", textContent: "Copy" });
  const code = token.content.replace(/\n$/, ""), firstLine = token.map[0] + (token.type === "fence" ? 1 : 0);
  appendText(add(add(block, "pre"), "code"), code, blockFlags(code, lines, firstLine));
}

function addInline(block, tokens, cursor) {
  const parents = [block];
  for (const token of tokens) {
    const { type, content, markup } = token, parent = parents.at(-1);
    if (type === "text") {
      appendText(parent, content, cursor.take(content));
    } else if (type === "text_special") {
      appendText(parent, content, Array(content.length).fill(cursor.take(markup).at(-1)));
    } else if (type === "code_inline") {
      cursor.take(markup);
      appendText(add(parent, "code"), content, cursor.take(content));
      cursor.take(markup);
    } else if (token.tag === "br") {
      cursor.take("\n");
      add(parent, "br");
    } else if (type === "image") {
      const address = token.attrGet("src"), link = address ? addLink(parent, address) : parent;
      cursor.take("![");
      appendText(link, content || address, content ? cursor.take(content) : []);
      cursor.position = token.end ?? cursor.position;
    } else if (token.tag === "a") {
      cursor.position = token.end ?? cursor.position;
      if (token.nesting > 0) parents.push(addLink(parent, token.attrGet("href")));
    } else {  // Emphasis, strong emphasis and struck text are all that is left.
      cursor.take(markup);
      if (token.nesting > 0) parents.push(parents.length < MAX_INLINE_DEPTH ? add(parent, token.tag) : parent);
    }
    if (token.nesting < 0) parents.pop();
  }
}

// Returns the elements for the Markdown in `pieces`, each of which is `{ text, drafted }`.
export function renderMarkdown(pieces) {
  const root = document.createDocumentFragment(), lines = lineCursors(pieces), parents = [root];
  let row = null;  // The cells of a table's row share one cursor.
  for (const token of parser.parse(lines.map((line) => line.text).join(""), {})) {
    const parent = parents.at(-1);
    if (token.hidden) continue;  // The paragraphs of a tight list have no element.
    if (token.type === "inline") {
      const flags = row ? row.take(token.content) : blockFlags(token.content, lines, token.map[0]);
      addInline(parent, token.children, new DraftCursor(token.content, flags));
    } else if (token.tag === "code") {
      addCodeBlock(parent, token, lines);
    } else if (token.nesting < 0) {
      parents.pop();
    } else {
      const element = add(token.tag === "table" ? add(parent, "div", { className: "table" }) : parent, token.tag);
      if (token.attrGet("start") !== null) element.start = token.attrGet("start");
      if (token.attrGet("style")) element.style.textAlign = token.attrGet("style").replace("text-align:", "");
      if (token.nesting > 0) parents.push(element);
    }
    if (token.tag === "tr") row = token.nesting > 0 ? lines[token.map[0]] : null;
  }
  return root;
}
