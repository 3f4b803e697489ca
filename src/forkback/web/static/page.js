// Making elements, and calling the server.

const TOKEN = new URLSearchParams(location.search).get("token");
const COLOUR_CODES = /\x1b\[[\d;]*m/g;
const CONTROL = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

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

export function button(label, onclick, kind = "") {
  return Object.assign(el(`button.${kind}`, label), { onclick });
}

// Control codes are spelled out, so that they can neither hide nor reorder text.
function visible(text) {
  return text
    .replace(COLOUR_CODES, "")
    .replace(/\r(?=\n|$)/g, "")
    .replace(CONTROL, (code) => `\\u${code.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

const whole = new Intl.NumberFormat("en");
export const number = (value) => whole.format(value);
export const count = (value, noun, plural = `${noun}s`) => `${number(value)} ${value === 1 ? noun : plural}`;
export const dollars = (cost) => (cost === undefined ? "–" : `$${cost.toFixed(cost < 1 ? 4 : 2)}`);
export const short = (step) => step.id.slice(0, 10);

export async function call(route, query, method = "GET") {
  const address = `api/${route}?${new URLSearchParams({ ...query, token: TOKEN })}`;
  const response = await fetch(address, { method }).catch(() => {
    throw new Error("The viewer's server does not answer. Is `forkback ui` still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// Fill an element once its content has come, or with the reason that it did not.
export function later(element, content) {
  set(element, { "aria-busy": true });
  content
    .catch((error) => el("p.error", error.message))
    .then((children) => set(fill(element, children), { "aria-busy": false }));
  return element;
}
