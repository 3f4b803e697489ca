// Branches side by side. A column is redrawn in parts, so that a new step does not reload its app.

import { ofComparison } from "./address.js";
import { allowApps, appView } from "./apps.js";
import { changes } from "./changes.js";
import { split, unified } from "./diff.js";
import { $, button, count, el, fill, load, number, option, set } from "./page.js";
import { askApply, askMerge } from "./review.js";
import { get } from "./server.js";
import { message, processes, stepLink } from "./step.js";
import { forkPoint, since } from "./trace.js";
import { usageTable } from "./usage.js";

const LISTED_STEPS = 5;

export function comparePanel(trace, names, onClose) {
  const [origin, between] = [el("p.note.origin"), el("section")];
  const add = set(el("select"), { id: "add-side", "aria-label": "Add a branch" });
  add.onchange = () => show([...names, add.value]);
  const columns = names.map((_, index) => column(trace, names, index, openApps));
  let drawn;

  function openApps() {
    allowApps(names.filter((_, index) => columns[index].hasApp()));
    for (const each of columns) each.updateApp();
  }

  function update() {
    const heads = names.map((name) => trace.branches.get(name));
    const present = heads.filter(Boolean);
    // A single branch is shown from its first step.
    const base = names.length > 1 ? present.reduce(forkPoint, present[0]) : since(null, present[0]).at(-1);
    offer(add, ["", "Add a branch…"], [...trace.branches.keys()].filter((name) => !names.includes(name)));
    fill(origin, present.length > 1 && (base ? ["They part after ", stepLink(base)] : "They share no step."));
    for (const [index, each] of columns.entries()) each.update(heads[index], base);
    const subject = heads.map((head) => head?.id).join();
    if (names.length !== 2 || subject === drawn) return;
    drawn = subject;
    // The reader keeps their place while the diffs of a moving branch are read again.
    between.style.minHeight = `${between.offsetHeight}px`;
    load(between, async () => present.length === 2 && changes(...heads, split));
  }

  const title = el("h2", names.length > 1 ? "Compare branches" : "Branch");
  const element = el(
    "div",
    el("div.heading", el("div", title, origin), add, button("Back to the graph", onClose)),
    el("div.sides", columns.map((each) => each.element)),
    between,
  );
  return { element, update };
}

const show = (names) => location.replace(ofComparison(names));

// A list is left alone unless it changed, as the user may have it open.
function offer(select, [value, label], others) {
  if (select.textContent !== [label, ...others].join("")) {
    fill(select, option(value, label), others.map((name) => option(name)));
  }
}

function column(trace, names, index, openApps) {
  const name = names[index];
  const choice = set(el("select"), { id: `side-${index}`, "aria-label": `Branch ${index + 1}` });
  choice.onchange = () => show(names.with(index, choice.value));
  const remove = set(button("×", () => show(names.toSpliced(index, 1))), { "aria-label": `Leave out ${name}` });
  const actions = [button("Merge…", () => askMerge(name)), button("Apply…", () => askApply(name), "primary")];
  const app = appView(name, openApps);
  const [usage, result, files, rest] = [el("div"), el("div"), el("section"), el("div")];
  const element = el(
    `section.side.${trace.colour(name)}`,
    el("div.heading", choice, actions, names.length > 1 && remove),
    app.element,
    usage,
    result,
    files,
    rest,
  );
  let drawn;

  function update(head, base) {
    offer(choice, [name, name], [...trace.branches.keys()].filter((other) => other !== name));
    for (const action of actions) action.disabled = !head;
    app.element.hidden = !head;
    const own = since(base, head);
    fill(usage, usageTable(trace, [[base && names.length > 1 ? "Since fork" : "In all", own]]));
    const subject = `${head?.id} ${base?.id}`;
    if (subject === drawn) return;
    drawn = subject;
    if (head) app.update(head);
    const absence = el("p.remark", `There is no branch ${name}. It may have been discarded.`);
    load(result, async () => (head ? outcome(own) : absence));
    load(files, async () => head && base && names.length !== 2 && changes(base, head, unified));
    load(rest, async () => head && [ownSteps(own), processes((await get("step", { step: head.id })).processes)]);
  }

  return {
    element,
    update,
    hasApp: () => Boolean($(".screen", app.element)) && !app.element.hidden,
    updateApp: () => trace.branches.has(name) && app.update(trace.branches.get(name)),
  };
}

// How a branch ended: the last note on it, such as an attempt's score, and the agent's last words.
async function outcome(own) {
  const last = (...types) => own.find((step) => types.includes(step.type));
  const told = async (step) => message(step, await get("step", { step: step.id }), "Open this step to see more.");
  return Promise.all([last("model", "wrap_reply"), last("note")].filter(Boolean).map(told));
}

function ownSteps(own) {
  const latest = own.filter((step) => step.type !== "background").slice(0, LISTED_STEPS);
  return [
    el("h3", `${count(own.length, "step")} of its own`),
    el("ul.steps", latest.map((step) => el("li", stepLink(step)))),
    own.length > latest.length && el("p.note", `And ${number(own.length - latest.length)} more.`),
  ];
}
