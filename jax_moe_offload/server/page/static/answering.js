// Writes the model's answer into the last message of a conversation. If that has text already, the model continues it.

import * as api from "./api.js";
import { forModel } from "./conversation.js";

export class Answering {
  number = null; // the server's, for this request
  #aborter = new AbortController();

  constructor(conversation, onChange) {
    Object.assign(this, { conversation, onChange, message: conversation.path().at(-1) });
  }

  stop() {
    this.#aborter.abort();
  }

  async run({ system, sampling }) {
    const { message } = this;
    Object.assign(message, { finish: null, error: null, usage: null, speed: null });
    try {
      await this.#read(await this.#start(system, sampling));
    } catch (error) {
      if (error instanceof api.ApiError) message.error = error.message;
      else if (!this.#aborter.signal.aborted) message.error = `the server cannot be reached (${error.message})`;
    }
  }

  // Drops a quarter of the turns at a time, oldest first, until the server takes the prompt.
  async #start(system, sampling) {
    const { conversation, message } = this;
    const path = conversation.path();
    const most = path.length - 2;
    const end = message.content || message.reasoning ? path.length : -1;
    // It starts from the last cut, whose prompt the server has cached. An edit further back may need a smaller one.
    for (let dropped = Math.min(conversation.dropped, message.dropped ?? path.at(-3)?.dropped ?? 0); ; ) {
      try {
        const messages = forModel(path.slice(dropped, end), system);
        const stream = await api.complete({ ...sampling, messages }, this.#aborter.signal);
        conversation.dropped = message.dropped = dropped;
        return stream;
      } catch (error) {
        const isTooLong = error.code === "context_length_exceeded" || error.status === 413;
        if (!isTooLong || dropped === most) throw error;
        dropped += 2 * Math.ceil((most - dropped) / 8);
      }
    }
  }

  async #read({ number, chunks }) {
    const { message } = this;
    const sent = performance.now();
    let [first, last] = [null, sent];
    this.number = number;
    for await (const { choices, usage } of chunks) {
      const { content, reasoning } = choices[0]?.delta ?? {};
      if (content || reasoning) {
        const now = performance.now();
        if (reasoning && first) message.reasoningSeconds = (message.reasoningSeconds ?? 0) + (now - last) / 1000;
        [first, last] = [first ?? now, now];
        message.content += content ?? "";
        message.reasoning += reasoning ?? "";
      }
      message.finish ??= choices[0]?.finish_reason;
      if (usage) {
        message.usage = usage;
        message.promptSeconds = ((first ?? performance.now()) - sent) / 1000;
        // Tokens arrive in bunches, so a short answer's times tell little.
        if (first && last - first > 250) message.speed = ((usage.completion_tokens - 1) * 1000) / (last - first);
      }
      this.onChange();
    }
  }
}
