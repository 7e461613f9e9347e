// A conversation is a tree of messages: an edit, or another answer, is a sibling of the message that it replaces.

// `crypto.randomUUID` is missing over plain HTTP.
const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export class Conversation {
  answering = null; // the `Answering` under way
  dropped = 0; // the oldest messages of the path, which no longer fit the context

  // `chosen` maps a message's id to that of the child on the path, and "" to the first message's.
  constructor(record = { id: newId(), changed: 0, messages: [], chosen: {} }) {
    this.record = record;
  }

  get title() {
    const [first] = this.path();
    return first ? first.content.trim().slice(0, 100) || "An image" : "";
  }

  // The messages that are shown.
  path() {
    const { messages, chosen } = this.record;
    const withId = new Map(messages.map((message) => [message.id, message]));
    const path = [];
    for (let id = chosen[""]; id; id = chosen[id]) path.push(withId.get(id));
    return path;
  }

  siblings(message) {
    return this.record.messages.filter((other) => other.parent === message.parent);
  }

  choose(message) {
    this.record.chosen[message.parent] = message.id;
  }

  add(parent, role, content = "", images = []) {
    const message = { id: newId(), parent, role, content, reasoning: "", images };
    this.record.messages.push(message);
    this.record.changed = Date.now();
    this.choose(message);
    return message;
  }
}

const imagePart = (url) => ({ type: "image_url", image_url: { url } });

// In the form of chat completions, which the `chat` command's /load also reads.
export function forModel(messages, system) {
  const turns = messages.map(({ role, content, reasoning, images }) => ({
    role,
    content: images?.length ? [...images.map(imagePart), { type: "text", text: content }] : content,
    reasoning_content: reasoning || undefined,
  }));
  return system ? [{ role: "system", content: system }, ...turns] : turns;
}
