// The part of the address after "#" says what the page shows, so that every view can be linked to.

import { short } from "./page.js";

const escaped = (name) => encodeURIComponent(name).replaceAll("%2F", "/");

export const ofStep = (step) => `#${short(step)}`;
export const ofFile = (key) => `#file=${key}`;
export const ofComparison = (names) => `#compare=${names.map(escaped).join()}`;

// One of `{ step }`, `{ file }` and `{ compare }`. The step is "" if the address names nothing.
export function wanted() {
  const [, view, rest] = /^#?(?:(file|compare)=)?(.*)$/s.exec(location.hash);
  if (view === "file") return { file: rest };
  return view ? { compare: unescaped(rest).split(",") } : { step: rest };
}

// The text as it is, if it is not UTF-8 once decoded.
export function unescaped(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
