// The history of one file: each step that changed it, on any branch, newest first.

import { unescaped } from "./address.js";
import { content } from "./changes.js";
import { branchTag } from "./graph.js";
import { count, el, later, load } from "./page.js";
import { get } from "./server.js";
import { stepLink, when } from "./step.js";

const OPEN_AT_FIRST = 6;

export function filePanel(trace, key) {
  const body = el("div");
  const entries = new Map(); // They are kept, so that a new step closes no diff.
  async function read() {
    const found = await get("history", { key });
    const steps = Object.keys(found).reverse().map((id) => trace.steps.get(id)).filter(Boolean);
    for (const [index, step] of steps.entries()) {
      if (!entries.has(step)) entries.set(step, entry(trace, step, key, found[step.id], index < OPEN_AT_FIRST));
    }
    const title = steps.length ? `${count(steps.length, "step")} changed it` : "No step changed it";
    return [el("h3", title), steps.map((step) => entries.get(step))];
  }
  const element = el("div", el("h2", "History of", el("code", unescaped(key))), body);
  return { element, update: () => body.ariaBusy === "true" || load(body, () => read()) };
}

function entry(trace, step, key, how, open) {
  const heading = el("summary", branchTag(trace, step.branch), stepLink(step), el(`span.how.${how}`, how));
  const row = el("details.file", heading, el("p.note", when(step), step.behind && " · left behind"));
  const between = { old: step.parents[0].id, new: step.id };
  row.addEventListener("toggle", () => row.append(later(el("div"), () => content(between, key))), { once: true });
  row.open = open;
  return row;
}
