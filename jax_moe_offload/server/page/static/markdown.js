// Shows a text that may be growing. The server renders and sanitises it, and until then it is shown as it is.

import * as api from "./api.js";
import { copyButton, element, sleep } from "./dom.js";

const LEAST_PAUSE = 100; // milliseconds
const MOST_PAUSE = 1000;
const PAUSE_FACTOR = 5; // A pause is this many times the rendering before it, which leaves the cores to the model.
const OPEN_BLOCKS = 2; // More text can still join the last block to the one before, as a list's next item does.

export class Markdown {
  element = element("div", { className: "markdown" });
  #blocks = []; // each with its first line, its HTML and its element
  #wanted = { text: "", isGrowing: false };
  #shown = this.#wanted;
  #isBusy = false;
  #isPlain = false; // since the last rendering failed
  #isRefused = false; // The server found it too large or too slow, so it is not sent again.

  // If the server could not be reached the last time, even the same text is sent again.
  async show(text, isGrowing) {
    if (text !== this.#wanted.text || isGrowing !== this.#wanted.isGrowing || this.#isPlain) {
      this.#wanted = { text, isGrowing };
    }
    if (!this.#blocks.length) this.#showPlain(text);
    if (this.#isBusy) return;
    this.#isBusy = true;
    while (this.#shown !== this.#wanted) {
      const started = performance.now();
      const wanted = this.#wanted;
      await this.#render(wanted);
      this.#shown = wanted;
      const pause = this.#isPlain ? MOST_PAUSE : PAUSE_FACTOR * (performance.now() - started);
      if (wanted.isGrowing) await sleep(Math.min(Math.max(LEAST_PAUSE, pause), MOST_PAUSE));
    }
    this.#isBusy = false;
  }

  async #render({ text, isGrowing }) {
    const kept = isGrowing ? Math.max(this.#blocks.length - OPEN_BLOCKS, 0) : 0;
    const firstLine = kept ? this.#blocks[kept].line : 0;
    const lines = text.split(/\r\n?|\n/).slice(firstLine);
    const rendered = text ? await this.#ask(lines.join("\n")) : [];
    this.#isPlain = rendered === null;
    if (this.#isPlain) return this.#showPlain(this.#wanted.text);
    if (!rendered.length && !kept) return this.#showPlain(text);
    if (!this.#blocks.length) this.element.replaceChildren();

    // A block that is as it was keeps its element, and so any selection in it.
    const old = this.#blocks.splice(kept);
    for (const [line, html] of rendered) {
      const before = old.shift();
      const block = before?.html === html ? before.block : newBlock(html);
      if (!before) this.element.append(block);
      else if (block !== before.block) before.block.replaceWith(block);
      this.#blocks.push({ line: firstLine + line, html, block });
    }
    for (const { block } of old) block.remove();
  }

  async #ask(text) {
    try {
      return this.#isRefused ? null : await api.markdownBlocks(text);
    } catch (error) {
      this.#isRefused = [413, 422].includes(error.status);
      return null;
    }
  }

  #showPlain(text) {
    this.#blocks = [];
    this.element.replaceChildren(...(text ? [element("p", { className: "plain", dir: "auto" }, text)] : []));
  }
}

// The only place where the page parses HTML.
function newBlock(html) {
  const block = element("div", { innerHTML: html, dir: "auto" });
  for (const code of block.querySelectorAll("pre > code")) {
    const language = element("span", {}, code.className.replace("language-", ""));
    const copy = copyButton("Copy the code", () => code.textContent);
    const figure = element("figure", { dir: "ltr" }, element("figcaption", {}, language, copy));
    const pre = code.parentElement;
    pre.replaceWith(figure);
    figure.append(pre);
  }
  return block;
}
