// What stands beside the graph: one step, or two branches.

import { askFork, askRevert } from "./actions.js";
import { changes, split, unified } from "./changes.js";
import { gist, names } from "./graph.js";
import { button, call, count, dollars, el, later, number, set, short } from "./page.js";
import { forkPoint, sum } from "./trace.js";

const COMPARED_STEPS = 8;
const TABS = { Step: stepTab, Conversation: conversationTab };
let openTab = "Step";

export function stepPanel(trace, step) {
  const body = el("div");
  const tabs = Object.keys(TABS).map((name) => button(name, () => open(name)));
  function open(name) {
    openTab = name;
    for (const tab of tabs) set(tab, { "aria-pressed": tab.textContent === name });
    body.replaceChildren(later(el("div"), TABS[name](trace, step)));
  }
  open(openTab);
  const when = new Date(step.time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  return [
    el(
      "div.heading",
      el("h2", el("code", short(step)), el("span.names", stepNames(trace, step))),
      button("Fork…", () => askFork(step), "primary"),
      button("Revert…", () => askRevert(step)),
    ),
    el("p.note", `Step ${number(step.depth)} · written on ${step.branch} · ${when}`),
    usageTable([["This step", step.usage], ["Up to here", step.total]]),
    el("div.tabs", tabs),
    body,
  ];
}

export function stepNames(trace, step) {
  return step.behind ? el("span.tag", "left behind") : names(trace, step, 8);
}

async function stepTab(trace, step) {
  const told = await call("step", { step: step.id });
  const [parent] = step.parents;
  return [
    told.remarks.map((remark) => el("p.remark", remark)),
    message(step, told, `This is cut short. \`forkback show ${short(step)}\` prints all of it.`),
    told.images.map(({ media_type, data }) =>
      set(el("img"), { src: `data:${media_type};base64,${data}`, alt: "An image in the message" }),
    ),
    told.model && el("p.note", `Answered by ${told.model}`),
    parent && later(el("section"), changes(parent, step, unified)),
    processes(told.processes),
  ];
}

async function conversationTab(trace, step) {
  const told = await call("messages", { step: step.id });
  const earlier = trace.steps.get(told.at(-1).id).parents[0];
  const rest = el("div", earlier && button("Show earlier steps", () => later(rest, conversationTab(trace, earlier))));
  return [told.map((each) => message(trace.steps.get(each.id), each, "Open this step to see more.")), rest];
}

function message(step, { summary, details, cut }, whenCut) {
  // Many summaries end with the text that the details begin with. It is said once.
  const [, speaker, said] = /^([^:\n]{1,40}): (.+)/s.exec(gist(step, summary)) ?? [];
  const repeats = said && details.trimStart().startsWith(said.slice(0, 500));
  const link = set(el("a.id", short(step)), { href: `#${short(step)}` });
  return el(
    `article.${["user", "wrap_prompt"].includes(step.type) ? "asked" : ""}`,
    el("p", link, repeats ? speaker : gist(step, summary)),
    details && el(repeats ? "pre.prose" : "pre", details),
    cut && el("p.note", whenCut),
  );
}

function processes(list) {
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

function usageTable(rows) {
  const row = ([label, { cost, input_tokens = 0, cached_tokens = 0, output_tokens = 0 }]) => {
    const share = input_tokens > 0 && el("small", ` ${Math.floor((100 * cached_tokens) / input_tokens)}%`);
    const tokens = [number(input_tokens), [number(cached_tokens), share], number(output_tokens)];
    const cells = [dollars(cost), ...(input_tokens || output_tokens ? tokens : tokens.fill("–"))];
    return el("tr", el("th", label), cells.map((cell) => el("td", cell)));
  };
  const titles = ["Cost", "Tokens in", "Cached", "Out"].map((title) => el("th", title));
  return el("table.usage", el("tr", el("td"), titles), rows.map(row));
}

export function comparePanel(trace, pair, onChoose) {
  const heads = pair.map((name) => trace.branches.get(name));
  const base = forkPoint(...heads);
  const side = (head, index) => {
    const choice = el("select", [...trace.branches.keys()].map((name) => el("option", name)));
    choice.value = pair[index];
    choice.onchange = () => onChoose(pair.with(index, choice.value));
    const label = index ? "Right branch" : "Left branch";
    const told = call("step", { step: head.id });
    return el(
      `section.side.${trace.colour(pair[index])}`,
      set(choice, { id: `side-${index}`, "aria-label": label }),
      usageTable([[base ? "Since fork" : "In all", sum(head.total, base?.total, -1)]]),
      ownSteps(head, base),
      later(el("div"), told.then((each) => processes(each.processes))),
    );
  };
  return [
    el("div.heading", el("h2", "Compare branches")),
    el("p.note", base ? ["They part after ", stepLink(base)] : "They share no step."),
    el("div.sides", heads.map(side)),
    later(el("section"), changes(...heads, split)),
  ];
}

function ownSteps(head, base) {
  const total = head.depth - (base?.depth ?? 0);
  const latest = [];
  for (let step = head; latest.length < Math.min(total, COMPARED_STEPS); step = step.parents[0]) {
    latest.push(el("li", stepLink(step)));
  }
  return [
    el("h3", `${count(total, "step")} of its own`),
    el("ul.steps", latest),
    total > latest.length && el("p.note", `And ${number(total - latest.length)} earlier.`),
  ];
}

const stepLink = (step) => set(el("a", gist(step)), { href: `#${short(step)}` });
