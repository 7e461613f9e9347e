// Ways to make elements. Text always goes in as text.

const SVG = "http://www.w3.org/2000/svg";
const ICONS = {
  check: "M5 13l4 4L19 7",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  edit: "M4 20l1-5L16 4l4 4L9 19zM14 6l4 4",
  grid: "M4 4h6v6H4zM14 4h6v6h-6zM4 14h6v6H4zM14 14h6v6h-6z",
  image: "M4 5h16v14H4zM4 16l5-5 4 4 2-2 5 4M15 9h.01",
  left: "M14 6l-6 6 6 6",
  menu: "M4 6h16M4 12h16M4 18h10",
  plus: "M12 5v14M5 12h14",
  redo: "M19 13a7 7 0 1 1-2-6l2 2M19 4v5h-5",
  right: "M10 6l6 6-6 6",
  sliders: "M4 8h16M4 16h16M9 5v6M15 13v6",
  stop: "M8 8h8v8H8z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  up: "M12 19V5M6 11l6-6 6 6",
  widen: "M3 12h18M7 8l-4 4 4 4M17 8l4 4-4 4",
};

export const byId = (id) => document.getElementById(id);
export const count = (number) => Math.round(number).toLocaleString("en");
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// A screen reader announces a status each time that it is set, even to the same text.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function setIcon(button, name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS(SVG, tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  button.querySelector("svg")?.remove();
  button.prepend(svg);
  button.title ||= button.getAttribute("aria-label") ?? "";
  return button;
}

export function iconButton(name, label, onclick, disabled = false) {
  const button = element("button", { type: "button", onclick, disabled });
  button.setAttribute("aria-label", label);
  return setIcon(button, name);
}

export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    await copy(text());
    setIcon(button, "check");
    await sleep(1200);
    setIcon(button, "copy");
  });
  return button;
}

// A page from another machine, over plain HTTP, has no `navigator.clipboard`.
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

// For a label that holds a span and a progress bar. Without a total, the bar only shows that work goes on.
export function showProgress(label, text, done, total) {
  const [span, bar] = label.children;
  setText(span, text);
  if (total) Object.assign(bar, { max: total, value: done });
  else bar.removeAttribute("value");
  return label;
}

export const newProgress = () => element("label", { className: "progress" }, element("span"), element("progress"));

// Enter submits, except on a touch keyboard, which has no other way to break a line. The field grows with its text.
export function makeTextField(textarea) {
  const fit = () => {
    textarea.style.height = "auto";
    textarea.style.height = `${textarea.scrollHeight}px`;
  };
  textarea.addEventListener("input", fit);
  textarea.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches) {
      event.preventDefault();
      textarea.form.requestSubmit();
    }
  });
  return fit;
}
