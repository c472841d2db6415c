// Copies text for the Copy buttons.

const FEEDBACK_MILLISECONDS = 1500;

// Browsers offer `navigator.clipboard` only over https and on localhost. This older way also works over plain http.
function copyBySelection(text) {
  const focused = document.activeElement;
  const box = Object.assign(document.createElement("textarea"), { value: text, readOnly: true });
  Object.assign(box.style, { position: "fixed", top: "0", opacity: "0" });
  document.body.append(box);
  box.select();
  const copied = document.execCommand("copy");
  box.remove();
  focused.focus({ preventScroll: true });
  return copied;
}

// Copies `text`, and says on `button` for a moment whether that worked.
export async function copy(text, button) {
  const copied = navigator.clipboard
    ? await navigator.clipboard.writeText(text).then(() => true, () => copyBySelection(text))
    : copyBySelection(text);
  button.dataset.label ??= button.textContent;
  button.textContent = copied ? "Copied" : "The browser refused to copy";
  setTimeout(() => (button.textContent = button.dataset.label), FEEDBACK_MILLISECONDS);
}
