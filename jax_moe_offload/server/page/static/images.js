// The images that wait to go with the next message: pasted, dropped or chosen.

import { byId, element, iconButton } from "./dom.js";

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_BYTES = 1 << 20; // Every later turn sends the image again, so a larger one is drawn anew.
const MOST_PIXELS = 1 << 22; // No model reads more.

export const thumbnail = (url, index) => element("img", { src: url, alt: `Image ${index + 1}` });

export class Attachments {
  urls = [];
  reading = Promise.resolve(); // until all that were given are in `urls`
  #sees = false;

  constructor() {
    const take = (event, transfer) => {
      // A spreadsheet's cells come as a text and a picture of it.
      const isText = event.type === "paste" && ["text/plain", "text/html"].every((own) => transfer.types.includes(own));
      if (isText || !transfer.files.length) return;
      event.preventDefault();
      this.#add(transfer.files);
    };
    byId("message").addEventListener("paste", (event) => take(event, event.clipboardData));
    document.addEventListener("drop", (event) => take(event, event.dataTransfer));
    document.addEventListener(
      "dragover",
      (event) => event.dataTransfer.types.includes("Files") && event.preventDefault(),
    );
    byId("attach").onclick = () => byId("files").click();
    byId("files").onchange = ({ target }) => {
      this.#add(target.files);
      target.value = "";
    };
  }

  set sees(sees) {
    this.#sees = sees;
    byId("attach").hidden = !sees;
  }

  clear() {
    this.urls = [];
    this.#show();
  }

  #add([...files]) {
    if (!this.#sees) return this.#show("This model cannot see images.");
    this.reading = this.reading.then(async () => {
      let problem = "";
      for (const file of files) {
        try {
          this.urls.push(await dataUrl(await fitForSending(file)));
        } catch {
          problem = `${file.name} is no image that this browser can read.`;
        }
      }
      this.#show(problem);
    });
  }

  #show(problem = "") {
    const item = (url, index) => {
      const remove = () => {
        this.urls.splice(index, 1);
        this.#show();
        byId("message").focus();
      };
      return element("li", {}, thumbnail(url, index), iconButton("close", `Remove image ${index + 1}`, remove));
    };
    byId("attachments").replaceChildren(...this.urls.map(item));
    Object.assign(byId("unattached"), { hidden: !problem, textContent: problem });
  }
}

async function fitForSending(file) {
  const bitmap = await createImageBitmap(file); // It is upright, by its EXIF.
  const scale = Math.min(1, Math.sqrt(MOST_PIXELS / (bitmap.width * bitmap.height)));
  if (scale === 1 && file.size <= MOST_BYTES && SENT_AS_THEY_ARE.includes(file.type)) return file;
  const [width, height] = [bitmap.width, bitmap.height].map((size) => Math.ceil(size * scale));
  const canvas = new OffscreenCanvas(width, height);
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(blob);
  });
}
