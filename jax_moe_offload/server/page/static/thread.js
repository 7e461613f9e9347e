// The messages of the open conversation.

import { byId, copyButton, count, element, iconButton, makeTextField, newProgress, showProgress } from "./dom.js";
import { thumbnail } from "./images.js";
import { Markdown } from "./markdown.js";

export class Thread {
  #views = new Map(); // by message id

  // `actions` has edit(message, text), regenerate(message), resume() and choose(message).
  constructor(actions) {
    this.actions = actions;
    this.#followTheEnd();
  }

  show(conversation) {
    const path = conversation.path();
    const views = new Map();
    for (const message of path) {
      const view = this.#views.get(message.id) ?? new (message.role === "user" ? Question : Answer)(this.actions);
      view.show(message, conversation, message === path.at(-1));
      views.set(message.id, view);
    }
    for (const [id, view] of this.#views) if (!views.has(id)) view.element.remove();
    for (const [id, view] of views) if (!this.#views.has(id)) byId("thread").append(view.element);
    this.#views = views;
    byId("thread").setAttribute("aria-busy", Boolean(conversation.answering));
    byId("welcome").hidden = path.length > 0;
  }

  viewOf(message) {
    return this.#views.get(message.id);
  }

  scrollToEnd() {
    this.isAtEnd = true;
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
  }

  // New text scrolls into view, unless the reader has scrolled up.
  #followTheEnd() {
    const scroller = byId("scroller");
    let top = 0;
    scroller.addEventListener("scroll", () => {
      const isNearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
      this.isAtEnd = isNearEnd || (this.isAtEnd && scroller.scrollTop >= top);
      top = scroller.scrollTop;
    });
    const observer = new ResizeObserver(() => this.isAtEnd && this.scrollToEnd());
    for (const target of [scroller, byId("column")]) observer.observe(target);
  }
}

// How far a request has come, as the arguments of `showProgress`.
export function progressOf(request) {
  if (!request.has_started) return ["Waiting for its turn"];
  const { read, prompt, written } = request;
  if (!written) return [`Reading ${count(read)} of ${count(prompt)} tokens`, read, prompt];
  return [`${count(written)} tokens, at ${request.tokens_per_second.toFixed(1)} a second`];
}

// The arrows that switch between a message's versions, or null if it has only one.
function versions(message, conversation, choose) {
  const siblings = conversation.siblings(message);
  const index = siblings.indexOf(message);
  const step = (icon, label, other) =>
    iconButton(icon, label, () => choose(other), !other || Boolean(conversation.answering));
  if (siblings.length === 1) return null;
  return element(
    "span",
    { className: "versions" },
    step("left", "Earlier version", siblings[index - 1]),
    `${index + 1}/${siblings.length}`,
    step("right", "Later version", siblings[index + 1]),
  );
}

function fill(parent, ...children) {
  parent.replaceChildren(...children.filter(Boolean));
}

class Question {
  element = element("article", { className: "user", ariaLabel: "You" });
  #form = null; // while it is edited
  #images = null;

  constructor(actions) {
    this.actions = actions;
  }

  show(message, conversation) {
    Object.assign(this, { message, conversation });
    if (this.#form) return;
    const tools = element(
      "div",
      { className: "tools" },
      versions(message, conversation, this.actions.choose),
      copyButton("Copy", () => message.content),
      iconButton("edit", "Edit", () => this.edit(), Boolean(conversation.answering)),
    );
    this.#images ??=
      message.images?.length && element("div", { className: "images" }, ...message.images.map(thumbnail));
    const text = message.content && element("p", { className: "plain", dir: "auto" }, message.content);
    fill(this.element, this.#images, text, tools);
  }

  edit() {
    const text = element("textarea", {
      value: this.message.content,
      rows: 1,
      ariaLabel: "Edited message",
      dir: "auto",
    });
    const close = () => {
      this.#form = null;
      this.show(this.message, this.conversation);
      byId("message").focus();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      if ((text.value.trim() || this.#images) && this.actions.edit(this.message, text.value)) close();
    };
    const buttons = element(
      "div",
      { className: "buttons" },
      element("button", { type: "button", className: "outlined", onclick: close }, "Cancel"),
      element("button", { className: "primary" }, "Send the edit"),
    );
    this.#form = element("form", { onsubmit }, text, buttons);
    this.#form.addEventListener("keydown", (event) => event.key === "Escape" && close());
    fill(this.element, this.#images, this.#form);
    makeTextField(text)();
    text.focus();
  }
}

class Answer {
  #content = new Markdown();
  #reasoning = new Markdown();
  #summary = element("summary");
  #details = element("details", { ontoggle: () => this.showText() }, this.#summary, this.#reasoning.element);
  #dropped = element("p", { className: "hint" });
  #progress = newProgress();
  #ending = element("div");
  element = element(
    "article",
    { className: "assistant", ariaLabel: "The model" },
    ...[this.#dropped, this.#details, this.#content.element, this.#progress, this.#ending],
  );

  constructor(actions) {
    this.actions = actions;
  }

  show(message, conversation, isLast) {
    this.message = message;
    this.isGrowing = conversation.answering?.message === message;
    this.showText();
    this.showRequest(null);
    if (this.isGrowing) return fill(this.#ending);

    const { regenerate, resume, choose } = this.actions;
    const isBusy = Boolean(conversation.answering);
    const resumeLabel = message.content || message.reasoning ? "Continue" : "Try again";
    const canResume = isLast && message.finish !== "stop";
    const tools = element(
      "div",
      { className: "tools" },
      versions(message, conversation, choose),
      copyButton("Copy", () => message.content),
      iconButton("redo", "Regenerate", () => regenerate(message), isBusy),
      canResume && element("button", { type: "button", className: "outlined", onclick: resume }, resumeLabel),
      element("span", { className: "figures" }, figures(message)),
    );
    fill(this.#ending, message.error && element("p", { className: "error", role: "alert" }, message.error), tools);
  }

  showText() {
    const { content, reasoning, reasoningSeconds, dropped } = this.message;
    const isReasoning = this.isGrowing && !content;
    const seconds = reasoningSeconds >= 1 ? ` for ${count(reasoningSeconds)} s` : "";
    this.#summary.textContent = `${isReasoning ? "Reasoning" : "Reasoned"}${seconds}`;
    this.#summary.classList.toggle("active", isReasoning);
    this.#details.hidden = !reasoning;
    if (this.#details.open) this.#reasoning.show(reasoning, isReasoning);
    this.#content.show(content, this.isGrowing);
    this.#progress.hidden = !this.isGrowing || Boolean(content || reasoning);
    this.#dropped.hidden = !dropped;
    this.#dropped.textContent = `The context is full, so the model did not see the first ${dropped} messages.`;
  }

  // `request` is its entry in the server's state, once it has one.
  showRequest(request) {
    showProgress(this.#progress, ...(request ? progressOf(request) : ["Sending"]));
  }
}

function figures({ usage, speed, promptSeconds, finish, error }) {
  if (!usage) return error ? "" : "Stopped";
  const { cached_tokens: cached } = usage.prompt_tokens_details;
  const parts = [
    `${count(usage.completion_tokens)} tokens${speed ? ` at ${speed.toFixed(1)} a second` : ""}`,
    `${count(usage.prompt_tokens - cached)} read in ${promptSeconds.toFixed(2)} s`,
    cached && `${count(cached)} cached`,
    finish === "length" && "cut at its limit",
  ];
  return parts.filter(Boolean).join(" · ");
}
