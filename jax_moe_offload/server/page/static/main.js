// Joins the parts: which conversation is open, and what the buttons and keys do.

import { Answering } from "./answering.js";
import { Conversation, forModel } from "./conversation.js";
import { byId, count, element, iconButton, makeTextField, setIcon, setText, showProgress } from "./dom.js";
import { EnginePanel } from "./engine.js";
import { Attachments } from "./images.js";
import { enginePanel, uncoverChat } from "./panels.js";
import { openSettings, settings } from "./settings.js";
import * as storage from "./storage.js";
import { Thread } from "./thread.js";
import { Watcher } from "./watcher.js";

const SAVE_MILLISECONDS = 2000; // while an answer grows

const conversations = new Map();
let current = new Conversation();
let server = null; // its last state, if it is ready

const [engine, watcher, attachments] = [new EnginePanel(), new Watcher(), new Attachments()];
const field = byId("message");
const fitField = makeTextField(field);
const canAsk = () => Boolean(server) && !current.answering;
const thread = new Thread({
  edit: (message, text) => ask(message.parent, text, message.images),
  regenerate(message) {
    if (!canAsk()) return;
    current.add(message.parent, "assistant");
    answer();
  },
  resume: () => canAsk() && answer(),
  choose(message) {
    current.choose(message);
    current.dropped = 0;
    save(current);
    show();
    thread.viewOf(message).element.querySelector(".versions :enabled").focus();
  },
});

// Sends a message. Returns false if the server is not ready, or this conversation is being answered.
function ask(parent, text, images) {
  if (!canAsk()) return false;
  current.add(current.add(parent, "user", text, images).id, "assistant");
  answer();
  return true;
}

async function answer() {
  const conversation = current; // Another may be opened meanwhile.
  const answering = new Answering(conversation, () => thread.viewOf(answering.message)?.showText());
  conversation.answering = answering;
  conversations.set(conversation.record.id, conversation);
  save(conversation);
  open(conversation);
  watcher.wake();
  const saving = setInterval(() => save(conversation), SAVE_MILLISECONDS);
  await answering.run(settings());
  clearInterval(saving);
  conversation.answering = null;
  save(conversation);
  show();
}

function save({ record }) {
  if (conversations.has(record.id)) storage.write(record).catch(warnUnsaved);
}

function warnUnsaved(error) {
  const text = `This browser cannot keep conversations (${error?.name}). Download those that you need.`;
  Object.assign(byId("unsaved"), { hidden: false, textContent: text });
}

function open(conversation) {
  current = conversation;
  history.replaceState(null, "", conversation.title ? `#${conversation.record.id}` : location.pathname);
  uncoverChat();
  show();
  thread.scrollToEnd();
  focusField();
}

// Not on a phone, where the keyboard would cover the answer.
function focusField() {
  if (!matchMedia("(pointer: coarse)").matches) field.focus();
}

function forget(id) {
  conversations.get(id)?.answering?.stop();
  conversations.delete(id);
  if (current.record.id === id) open(new Conversation());
  else show();
}

function show() {
  thread.show(current);
  showHistory();
  showComposer();
  byId("export").disabled = !current.title;
  document.title = current.title || "jax-moe-offload";
}

function showHistory() {
  const item = (conversation) => {
    const { title, record } = conversation;
    const link = element("button", { type: "button", title, onclick: () => open(conversation) }, title);
    link.setAttribute("aria-current", conversation === current);
    const remove = () => {
      if (!confirm(`Delete "${title}"? This cannot be undone.`)) return;
      forget(record.id);
      storage.remove(record.id).catch(warnUnsaved);
    };
    return element("li", {}, link, iconButton("trash", `Delete ${title}`, remove));
  };
  const newestFirst = [...conversations.values()].sort((a, b) => b.record.changed - a.record.changed);
  byId("conversations").replaceChildren(...newestFirst.map(item));
}

function showComposer() {
  Object.assign(byId("send"), { hidden: Boolean(current.answering), disabled: !server });
  byId("stop").hidden = !current.answering;
  const request = server?.requests.find(({ number }) => number === current.answering?.number);
  const lastUsage = current.path().findLast((message) => message.usage)?.usage;
  const used = Math.min(request ? request.prompt + request.written : lastUsage?.total_tokens, server?.context);
  byId("context").hidden = !used;
  if (used) showProgress(byId("context"), `Context ${count(used)} of ${count(server.context)}`, used, server.context);
  if (request) thread.viewOf(current.answering.message).showRequest(request);
}

function showState(state, error) {
  const wasReachable = byId("status").className !== "down";
  server = state?.loading ? null : state;
  const failure = { 401: "Locked", undefined: "Offline" }[error?.status] ?? error?.message;
  setText(byId("status"), error ? failure : server ? "Ready" : "Loading");
  byId("status").className = error ? "down" : server ? "ready" : "";
  if (state) setText(byId("model"), state.model);
  byId("loading").hidden = !state?.loading;
  if (state?.loading) showProgress(byId("loading"), state.loading.stage, state.loading.done, state.loading.total);
  if (server) attachments.sees = server.sees;
  engine.show(server);
  // While the server was away, Markdown was shown as plain text.
  if (state && !wasReachable) show();
  else showComposer();
}

function download() {
  const messages = forModel(current.path(), settings().system);
  const href = URL.createObjectURL(new Blob([JSON.stringify({ messages }, null, 2)], { type: "application/json" }));
  element("a", { href, download: `${current.title.slice(0, 40)}.json` }).click();
  URL.revokeObjectURL(href);
}

function onKey(event) {
  if (document.querySelector("dialog[open]") || event.isComposing) return;
  if (event.key === "Escape") {
    if (document.querySelector(".covering")) uncoverChat();
    else current.answering?.stop();
  } else if (event.key.toLowerCase() === "o" && event.shiftKey && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    open(new Conversation());
  } else if (event.key === "ArrowUp" && event.target === field && !field.value && current.title && canAsk()) {
    event.preventDefault();
    thread.viewOf(current.path().at(-2)).edit();
  }
}

for (const button of document.querySelectorAll("[data-icon]")) setIcon(button, button.dataset.icon);
for (const example of byId("examples").children) example.onclick = () => ask("", example.textContent);
byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  await attachments.reading;
  const isEmpty = !field.value.trim() && !attachments.urls.length;
  if (isEmpty || !ask(current.path().at(-1)?.id ?? "", field.value, attachments.urls)) return;
  field.value = "";
  attachments.clear();
  fitField();
};
byId("stop").onclick = () => {
  current.answering.stop();
  focusField();
};
byId("new").onclick = () => open(new Conversation());
byId("export").onclick = download;
byId("open-settings").onclick = () => openSettings(server?.sampling);
enginePanel.onToggle = () => watcher.wake();
document.addEventListener("keydown", onKey);
window.addEventListener("pagehide", () => current.answering && save(current));

storage.onOtherTabsChange((id, record) => {
  if (!record) return forget(id);
  if (!conversations.has(id)) conversations.set(id, new Conversation(record));
  else if (!conversations.get(id).answering) conversations.get(id).record = record;
  show();
});
const records = await storage.readAll().catch(warnUnsaved);
for (const record of records ?? []) conversations.set(record.id, new Conversation(record));
open(conversations.get(location.hash.slice(1)) ?? current);
watcher.run({ wantsPool: () => enginePanel.isOpen, isBusy: () => current.answering, onState: showState });
