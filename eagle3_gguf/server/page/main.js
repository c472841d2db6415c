// Holds the page's state, and connects it to the controls.

import { answer, hasText, newTurn } from "./conversation.js";
import { followEnd } from "./follow.js";
import { fetchModelNames, fetchProperties } from "./server.js";
import { load, save } from "./storage.js";
import { byId, drawConversation } from "./view.js";

// `cleared` holds the turns that New chat removed, until another turn is kept.
let { turns, cleared } = load("chat", { turns: [], cleared: [] });
let running = null;  // The AbortController of the answer that is being written.
const goToEnd = followEnd(byId("log"), byId("turns"));
const apiKey = () => byId("key").value.trim();

function saveChat() {
  byId("unsaved").hidden = save("chat", { turns, cleared });
}

function setDraft(text) {
  byId("text").value = text;
  save("draft", text);
}

function draw() {
  drawConversation(turns);
  byId("send").textContent = running ? "Stop" : "Send";
  byId("cleared").hidden = !cleared.length;
}

// Drawing would take cores from a local model, so it waits 100 ms, or ten times as long as it last took.
let drawTimer = null, drawMilliseconds = 0;
function drawSoon() {
  drawTimer ??= setTimeout(() => {
    const start = performance.now();
    drawTimer = null;
    draw();
    drawMilliseconds = performance.now() - start;
  }, Math.max(100, 10 * drawMilliseconds));
}

// Shows `error`, or with null removes the last one.
function report(error) {
  byId("notice").textContent = "";
  byId("problem").hidden = !error;
  byId("problem").textContent = error?.message ?? "";
  if (error?.code !== "invalid_api_key") return;
  byId("key-row").hidden = false;
  byId("key").focus();
  byId("key").select();
}

// Shows the one model and its device, or a list to choose from. Opening the page loads no model.
async function showModels() {
  const names = await fetchModelNames(apiKey());
  if (names.length > 1) {
    const chosen = load("model", "");
    byId("models").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
    byId("models").hidden = false;
    byId("model").hidden = true;
    return;
  }
  const { model_alias, device } = await fetchProperties({ key: apiKey() });
  byId("model").textContent = byId("model").title = `${model_alias} · ${device}`;
}

async function describeServer() {
  try {
    await showModels();
  } catch (error) {
    return report(error);
  }
  if (byId("key-row").hidden) return;
  report(null);
  byId("notice").textContent = "The API key was accepted.";
  byId("key-row").hidden = true;
  byId("text").focus();
}

// Answers `question` after the `earlier` turns. If that fails before any text comes, the conversation is put back as
// it was, and the result is false.
async function ask(question, earlier) {
  const before = turns, turn = newTurn(question, earlier), controller = new AbortController();
  let kept = true;
  turns = [...earlier, turn];
  running = controller;
  report(null);
  draw();
  goToEnd();
  saveChat();
  try {
    const options = { model: byId("models").value, key: apiKey(), signal: controller.signal, onChange: drawSoon };
    turn.status = await answer(turn, earlier, options);
  } catch (error) {
    turn.status = "broken";
    kept = hasText(turn);
    report(error);
  }
  if (running === controller) {  // Otherwise New chat has put this turn away.
    running = null;
    if (kept) cleared = [];
    else turns = before;
  }
  draw();
  saveChat();
  return kept;
}

async function send() {
  const question = byId("text").value;
  if (!question.trim()) return;
  setDraft("");
  if (!(await ask(question, turns))) setDraft([question, byId("text").value].filter(Boolean).join("\n"));
}

// Shows other turns, for New chat and for Undo.
function replaceChat(shown, putAway) {
  running?.abort();
  running = null;
  [turns, cleared] = [shown, putAway];
  if (byId("key-row").hidden) report(null);
  draw();
  goToEnd();
  saveChat();
  byId("text").focus();
}

function applyColour() {
  document.body.classList.toggle("coloured", byId("colour").checked);
  save("colour", byId("colour").checked);
}

// A button changes its meaning when it is clicked, or another moves under the pointer. So the second click of a
// double click does nothing.
document.addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
  byId("text").focus();
}, { capture: true });

byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  byId("text").focus();
  if (running) running.abort();
  else send();
});
byId("text").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) send();
});
byId("text").addEventListener("input", () => save("draft", byId("text").value));
byId("turns").addEventListener("click", (event) => {
  if (!event.target.matches(".retry") || running) return;
  byId("text").focus();
  ask(turns.at(-1).question, turns.slice(0, -1));
});
byId("clear").addEventListener("click", () => replaceChat([], turns.length ? turns : cleared));
byId("undo").addEventListener("click", () => replaceChat(cleared, []));
byId("colour").addEventListener("change", applyColour);
byId("models").addEventListener("change", () => save("model", byId("models").value));
byId("key").addEventListener("change", () => {
  save("key", apiKey());
  describeServer();
});
// A reload fires the first event. A phone may discard a hidden tab after only the second.
addEventListener("pagehide", saveChat);
document.addEventListener("visibilitychange", saveChat);

for (const turn of [...turns, ...cleared]) {
  if (turn.status === "running") turn.status = "broken";  // The page was left during this answer.
}
byId("text").value ||= load("draft", "");
byId("key").value = load("key", "");
byId("colour").checked = load("colour", false);
applyColour();
draw();
describeServer();
