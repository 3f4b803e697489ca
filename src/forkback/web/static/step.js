// The panel of one step.

import { askFork, askRevert } from "./actions.js";
import { ofComparison, ofStep } from "./address.js";
import { allowApps } from "./apps.js";
import { changes } from "./changes.js";
import { unified } from "./diff.js";
import { gist, isPrompt, names } from "./graph.js";
import { button, count, el, fill, later, link, notes, number, remarks, set, short } from "./page.js";
import { askApply, askMerge } from "./review.js";
import { get } from "./server.js";
import { since } from "./trace.js";
import { usageTable } from "./usage.js";

const TABS = { Step: stepTab, Conversation: conversationTab };
let openTab = "Step";

export function stepPanel(trace, step) {
  const [body, tags, app, usage] = [el("div"), el("span.names"), el("span"), el("div")];
  const tabs = Object.keys(TABS).map((name) => button(name, () => open(name)));
  function open(name) {
    openTab = name;
    for (const tab of tabs) set(tab, { "aria-pressed": tab.textContent === name });
    body.replaceChildren(later(el("div"), () => TABS[name](trace, step)));
  }
  open(openTab);
  // A head goes by its branch's name, which brings in what its processes have written since.
  const branch = () => (step.names.includes(step.branch) ? step.branch : step.names[0]);
  const revision = () => branch() ?? short(step);
  function openApp() {
    allowApps([branch()]);
    location.hash = ofComparison([branch()]);
  }
  const element = el(
    "div",
    el(
      "div.heading",
      el("h2", el("code", short(step)), tags),
      el(
        "div.buttons",
        app,
        button("Fork…", () => askFork(step)),
        button("Revert…", () => askRevert(step)),
        button("Merge…", () => askMerge(revision())),
        button("Apply…", () => askApply(revision()), "primary"),
      ),
    ),
    el("p.note", `Step ${number(step.depth)} · written on ${step.branch} · ${when(step)}`),
    usage,
    el("div.tabs", tabs),
    body,
  );
  const appButton = button("Open app", openApp);
  function update() {
    fill(tags, step.behind ? el("span.tag", "left behind") : names(trace, step, 8));
    fill(app, branch() && step.running > 0 && appButton);
    fill(usage, usageTable(trace, [["This step", [step]], ["Up to here", since(null, step)]]));
  }
  return { element, update };
}

export function when(step) {
  return new Date(step.time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
}

export const stepLink = (step) => set(link(gist(step), ofStep(step)), { title: gist(step) });

async function stepTab(trace, step) {
  const told = await get("step", { step: step.id });
  const [parent] = step.parents;
  return [
    remarks(told.remarks),
    message(step, told, `This is cut short. \`forkback show ${short(step)}\` prints all of it.`),
    told.images.map(({ media_type, data }) =>
      set(el("img"), { src: `data:${media_type};base64,${data}`, alt: "An image in the message" }),
    ),
    notes(told.other_images.map((type) => `An image of the type ${type} is not shown.`)),
    told.model && el("p.note", `Answered by ${told.model}`),
    parent && later(el("section"), () => changes(parent, step, unified)),
    notes(told.trace_files.map((path) => `It also changed ${path}, which is kept in the trace and has no diff.`)),
    processes(told.processes),
  ];
}

async function conversationTab(trace, step) {
  const told = await get("messages", { step: step.id });
  const earlier = trace.steps.get(told.at(-1).id).parents[0];
  const more = button("Show earlier steps", () => later(rest, () => conversationTab(trace, earlier)));
  const rest = el("div", earlier && more);
  return [told.map((each) => message(trace.steps.get(each.id), each, "Open this step to see more.")), rest];
}

export function message(step, { summary, details, cut }, whenCut) {
  // Many summaries end with the text that the details begin with. It is said once.
  const [, speaker, said] = /^([^:\n]{1,40}): (.+)/s.exec(gist(step, summary)) ?? [];
  const repeats = said && details.trimStart().startsWith(said.slice(0, 500));
  return el(
    `article.${isPrompt(step) ? "asked" : ""}`,
    el("p", link(short(step), ofStep(step), "id"), repeats ? speaker : gist(step, summary)),
    details && el(repeats ? "pre.prose" : "pre", details),
    cut && el("p.note", whenCut),
  );
}

export function processes(list) {
  const item = ({ command, restarted, memory_lost }) =>
    el(
      "li",
      el("code", command),
      restarted && el("p.note", `Restarted, as ${restarted}`),
      memory_lost && el("p.note", `A fork would restart it, as ${memory_lost}`),
    );
  const title = list.length ? count(list.length, "process", "processes") : "No processes";
  return [el("h3", title), el("ul.processes", list.map(item))];
}
