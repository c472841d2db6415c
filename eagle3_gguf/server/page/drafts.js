// Finds which characters of rendered Markdown were drafted. The parser says only which lines a block came from, so
// the text that it returns is matched against those lines, character by character.

// Walks along `text`. `flags` says for each UTF-16 code unit of it whether it was drafted.
export class DraftCursor {
  constructor(text, flags) {
    Object.assign(this, { text, flags, position: 0 });
  }

  // Moves past `shown`, skipping any markup within it, and returns a flag for each of its code units.
  take(shown) {
    return shown.split("").map((unit) => {
      // The parser turns some tabs and line breaks into spaces, so a space is not searched for.
      if (unit === " " && this.text[this.position] !== " ") return this.flags[this.position] ?? false;
      const found = this.text.indexOf(unit, this.position);
      if (found < 0) return false;
      this.position = found + 1;
      return this.flags[found];
    });
  }
}

// Returns a cursor for each line of the text of `pieces`, with its line break.
export function lineCursors(pieces) {
  const flags = pieces.flatMap(({ text, drafted }) => Array(text.length).fill(drafted));
  const lines = pieces.map((piece) => piece.text).join("").matchAll(/[^\r\n]*(?:\r\n?|\n|$)/g);
  return Array.from(lines, ({ 0: line, index }) => new DraftCursor(line, flags.slice(index, index + line.length)));
}

// Returns the flags for a block's `content`, which starts on line `first`. Each of its lines is the end of a line
// of the source, after such markup as "> " or "1. ".
export function blockFlags(content, lines, first) {
  return (content.match(/[^\n]*\n|[^\n]+/g) ?? []).flatMap((text, number) => {
    const line = lines[first + number];
    line.position = Math.max(line.text.lastIndexOf(text.replace(/\n$/, "")), 0);
    return line.take(text);
  });
}

// Appends `text` to `parent`, with each drafted run in a span.
export function appendText(parent, text, flags) {
  for (let start = 0, end = 0; start < text.length; start = end) {
    while (end < text.length && flags[end] === flags[start]) end += 1;
    const run = text.slice(start, end);
    parent.append(flags[start] ? Object.assign(document.createElement("span"), { className: "drafted", textContent: run }) : run);
  }
}
