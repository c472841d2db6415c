// Holds a conversation as plain data, and gets its answers within the model's context.
//
// A conversation is a list of turns. A turn's `reasoning` and `content` are lists of `{ text, drafted }` pieces.
// Its `status` is "running", "finished", "stopped", "broken" or "length". The first `dropped` turns of the
// conversation were left out of its prompt.

import { fetchProperties, streamAnswer } from "./server.js";

export function newTurn(question, earlier) {
  const dropped = earlier.at(-1)?.dropped ?? 0;
  return { question, reasoning: [], content: [], status: "running", dropped, tokens: 0, draftedTokens: 0, timings: null };
}

export const textOf = (pieces) => pieces.map((piece) => piece.text).join("");

export const hasText = (turn) => turn.reasoning.length + turn.content.length > 0;

function append(pieces, text, drafted = false) {
  if (!text) return;
  if (pieces.at(-1)?.drafted === drafted) pieces.at(-1).text += text;
  else pieces.push({ text, drafted });
}

// If `turn` already has some content, the last message is the assistant's, and the server continues it.
function messagesFor(turn, earlier) {
  const messages = [...earlier.slice(turn.dropped), turn].flatMap((each) => [
    { role: "user", content: each.question },
    { role: "assistant", content: textOf(each.content) },
  ]);
  return turn.content.length ? messages : messages.slice(0, -1);
}

// Drops the oldest turns that are still in the prompt, and returns whether there were any. It drops half of their
// text at once, since each drop makes the server prefill the rest again.
function dropOldest(turn, earlier) {
  const sizes = earlier.slice(turn.dropped).map((each) => each.question.length + textOf(each.content).length);
  let excess = sizes.reduce((sum, size) => sum + size, 0) / 2;
  for (const size of sizes) {
    if (excess <= 0) break;
    excess -= size;
    turn.dropped += 1;
  }
  return sizes.length > 0;
}

// Adds the text of one request to `turn`, and returns its finish reason.
async function request(turn, earlier, options) {
  const { tokens, draftedTokens } = turn;
  let finishReason = null;
  for await (const { choices, drafted, timings } of streamAnswer(messagesFor(turn, earlier), options)) {
    append(turn.reasoning, choices[0].delta.reasoning_content, drafted);
    append(turn.content, choices[0].delta.content, drafted);
    finishReason ??= choices[0].finish_reason;
    if (timings) {
      turn.timings = timings;
      turn.tokens = tokens + timings.predicted_n;
      turn.draftedTokens = draftedTokens + timings.draft_n_accepted;
    }
    options.onChange();
  }
  return finishReason;
}

// The finish reason "length" means either that the context is full, or that the server's -n was reached.
async function filledContext({ timings }, options) {
  const contextSize = (await fetchProperties(options)).default_generation_settings.n_ctx;
  return timings.cache_n + timings.prompt_n + timings.predicted_n >= contextSize;
}

// Writes the answer into `turn`, and returns its status. Whenever the context is full, before the answer or during
// it, the oldest turns are dropped and the answer goes on. `options` has the `model`, the API `key`, an abort
// `signal`, and `onChange`, which is called after each chunk.
export async function answer(turn, earlier, options) {
  for (;;) {
    try {
      if ((await request(turn, earlier, options)) !== "length") return "finished";
      if (!(await filledContext(turn, options)) || !dropOldest(turn, earlier)) return "length";
      // The server cannot continue reasoning, so an answer that has no content yet starts again.
      if (!turn.content.length) Object.assign(turn, { reasoning: [], tokens: 0, draftedTokens: 0 });
    } catch (error) {
      if (options.signal.aborted) return "stopped";
      if (error.code !== "context_length_exceeded" || !dropOldest(turn, earlier)) throw error;
    }
  }
}
