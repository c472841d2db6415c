// Draws the conversation and the speed of its last answer.

import { copy } from "./clipboard.js";
import { hasText, textOf } from "./conversation.js";
import { renderMarkdown } from "./markdown.js";

export const byId = (id) => document.getElementById(id);

const ENDINGS = {
  stopped: "You stopped this answer.",
  broken: "This answer was cut off.",
  length: "This answer was cut short by the length limit.",
};
const sections = new WeakMap();  // Each turn's element.

// Makes the children of `shown` like those of `wanted`. Nodes that are already right are kept, so that a selection,
// a click or a code block's scroll position survives while the answer grows.
function patch(shown, wanted) {
  const old = [...shown.childNodes], fresh = [...wanted.childNodes];
  old.slice(fresh.length).forEach((node) => node.remove());
  fresh.forEach((node, index) => {
    const current = old[index];
    if (!current) shown.append(node);
    else if (current.isEqualNode(node) || (current.nodeName === "BUTTON" && node.nodeName === "BUTTON")) return;
    else if (current instanceof Text && node.data?.startsWith(current.data)) current.appendData(node.data.slice(current.length));
    else if (current.cloneNode().isEqualNode(node.cloneNode())) patch(current, node);
    else current.replaceWith(node);
  });
}

function newSection(turn) {
  const section = byId("turn").content.firstElementChild.cloneNode(true), details = section.querySelector("details");
  section.querySelector(".user").textContent = turn.question;
  details.open = !turn.reasoningClosed;
  details.addEventListener("toggle", () => (turn.reasoningClosed = !details.open));
  section.addEventListener("click", ({ target }) => {
    if (target.matches(".copy-answer")) copy(textOf(turn.content), target);
    if (target.matches(".copy-code")) copy(target.closest(".code").querySelector("code").textContent, target);
  });
  sections.set(turn, section);
  drawAnswer(turn);
  return section;
}

function setNote(element, text) {
  element.hidden = !text;
  if (element.textContent !== text) element.textContent = text;
}

const rateOf = (timings) => (timings?.predicted_per_second ? ` · ${timings.predicted_per_second.toFixed(0)} tokens/s` : "");

function figuresOf(turn) {
  if (turn.tokens) return `${turn.tokens} tokens, ${turn.draftedTokens} of them drafted${rateOf(turn.timings)}`;
  return turn.status === "running" ? "Reading…" : "";
}

function drawAnswer(turn) {
  const part = (selector) => sections.get(turn).querySelector(selector), running = turn.status === "running";
  part(".assistant").setAttribute("aria-busy", running);  // A screen reader waits for the whole answer.
  part("details").hidden = !turn.reasoning.length;
  patch(part(".reasoning"), renderMarkdown(turn.reasoning));
  patch(part(".content"), renderMarkdown(turn.content));
  setNote(part(".ending"), ENDINGS[turn.status] ?? (running || hasText(turn) ? "" : "The model wrote nothing."));
  setNote(part(".figures"), figuresOf(turn));
  part(".copy-answer").hidden = running || !turn.content.length;
}

function drawSpeed(timings) {
  byId("speedup").textContent = byId("rate").textContent = "";
  if (!timings?.predicted_per_second) return;
  const perPass = (timings.predicted_n - 1) / Math.max(timings.predicted_n - 1 - timings.draft_n_accepted, 1);
  byId("speedup").textContent = `${(timings.speedup ?? perPass).toFixed(2)}×`;
  const rate = Object.assign(document.createElement("span"), { textContent: rateOf(timings) });
  byId("rate").append(timings.speedup ? "estimated speed-up" : "tokens a pass", rate);
}

function droppedNote(turn, previous) {
  if (turn.dropped === (previous?.dropped ?? 0)) return "";
  const dropped = turn.dropped === 1 ? "the oldest turn was" : `the ${turn.dropped} oldest turns were`;
  return `The context was full, so ${dropped} dropped from what the model reads.`;
}

// Only the last turn can have changed since an earlier call, so the others' answers are not drawn again.
export function drawConversation(turns) {
  const list = byId("turns"), last = turns.at(-1);
  turns.forEach((turn, index) => {
    const section = sections.get(turn) ?? newSection(turn);
    if (list.children[index] !== section) list.insertBefore(section, list.children[index] ?? null);
    setNote(section.querySelector(".dropped"), droppedNote(turn, turns[index - 1]));
    section.querySelector(".retry").hidden = turn !== last;
  });
  while (list.children.length > turns.length) list.lastElementChild.remove();
  if (last) {
    drawAnswer(last);
    sections.get(last).querySelector(".retry").hidden = sections.get(last).querySelector(".ending").hidden;
  }
  byId("empty").hidden = Boolean(last);
  drawSpeed(last?.timings);
}
