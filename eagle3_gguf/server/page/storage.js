// Keeps values over a reload. Only the colour switch outlives the tab: what is private is gone when the tab is
// closed, and two tabs never overwrite each other's conversation.

const PREFIX = "eagle3-gguf.1.";  // Raise the number when the shape of a stored value changes.
const storageOf = (name) => (name === "colour" ? localStorage : sessionStorage);

// Returns the stored value, or `fallback` if there is none or the browser blocks its storage.
export function load(name, fallback) {
  try {
    return JSON.parse(storageOf(name).getItem(PREFIX + name)) ?? fallback;
  } catch {
    return fallback;
  }
}

// Returns whether the value was stored. If it was not, no older value is left to pass for it.
export function save(name, value) {
  try {
    storageOf(name).removeItem(PREFIX + name);
    storageOf(name).setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
