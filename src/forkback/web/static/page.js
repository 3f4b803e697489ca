// Making elements, and wording figures.

const COLOUR_CODES = /\x1b\[[\d;]*m/g;
const CONTROL = /[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\ufeff]/g;

export const $ = (selector, within = document) => within.querySelector(selector);

// An element from "tag.class.class". Strings become text nodes, so nothing is ever parsed as HTML.
export function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  return fill(element, ...children);
}

export function fill(element, ...children) {
  const present = children.flat(Infinity).filter(Boolean);
  element.replaceChildren(...present.map((each) => (each instanceof Node ? each : visible(each))));
  return element;
}

export function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

export const link = (label, href, kind = "") => set(el(`a.${kind}`, label), { href });
export const option = (value, label = value) => set(el("option", label), { value });
export const remarks = (texts) => texts.map((text) => el("p.remark", text));
export const notes = (texts) => texts.map((text) => el("p.note", text));

export function button(label, onclick, kind = "") {
  return Object.assign(el(`button.${kind}`, label), { type: "button", onclick });
}

// Control codes are spelled out, so that they can neither hide nor reorder text.
export function spelled(text) {
  return text.replace(CONTROL, (code) => `\\u${code.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

const visible = (text) => spelled(text.replace(COLOUR_CODES, "").replace(/\r(?=\n|$)/g, ""));

const whole = new Intl.NumberFormat("en");
export const number = (value) => whole.format(value);
export const count = (value, noun, plural = `${noun}s`) => `${number(value)} ${value === 1 ? noun : plural}`;
export const dollars = (cost) => (cost === undefined ? "–" : `$${cost.toFixed(cost < 1 ? 4 : 2)}`);
export const short = (step) => step.id.slice(0, 10);

const latest = new WeakMap();

// Fill an element once `read` has its content, or with the reason that it failed. What the element
// holds stays until then, and of two reads for one element only the later counts.
export async function load(element, read) {
  latest.set(element, read);
  set(element, { "aria-busy": true });
  const content = await read().catch((error) =>
    el("p.error", error.message, " ", button("Try again", () => load(element, read), "again")),
  );
  if (latest.get(element) === read) set(fill(element, content), { "aria-busy": false });
}

export function later(element, read) {
  load(element, read);
  return element;
}
