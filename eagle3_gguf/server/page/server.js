// Calls the server. Every failure becomes an error whose message can be shown as it is.

// `code` is the code in the server's error, if it sent one.
class ServerError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

async function call(path, key, options = {}) {
  if (/[^ -~]/.test(key)) throw new ServerError("An API key has only ASCII characters. Check it.", "invalid_api_key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError("The server can't be reached. Is it running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const message = key ? "That API key is wrong. Enter another." : "This server needs an API key. Enter it below.";
    throw new ServerError(message, "invalid_api_key");
  }
  const error = (await response.json().catch(() => null))?.error;
  throw new ServerError(error?.message ?? `The server answered ${response.status}.`, error?.code);
}

export async function fetchModelNames(key) {
  return (await (await call("v1/models", key)).json()).data.map((model) => model.id);
}

// On a server with several models, this loads `model`. An empty name means the default one.
export async function fetchProperties({ model = "", key, signal }) {
  return (await call(`props${model && `?${new URLSearchParams({ model })}`}`, key, { signal })).json();
}

// Yields the chunks of the answer to `messages`.
export async function* streamAnswer(messages, { model, key, signal }) {
  const body = JSON.stringify({ model: model || undefined, messages, stream: true, mark_drafts: true, timings_per_token: true });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError("The connection to the server was lost. Is it running?");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (!event.startsWith("data: ")) continue;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new ServerError(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
}
