// Keeps the page in step with the store, and wires its controls.

import { askFork, askRevert, enableActions } from "./actions.js";
import { Graph } from "./graph.js";
import { $, count, el, fill, set, short } from "./page.js";
import { comparePanel, stepNames, stepPanel } from "./panels.js";
import { Trace } from "./trace.js";

const POLL_MS = 300;
const SETTLE_MS = 100;

const trace = new Trace();
const graph = new Graph($("#graph"), trace, onSelect);
const panel = $("#panel");
let compared = null; // The names of two branches, while they are compared.
let shown; // What the panel holds: a step, or a line that names what is compared.
let settling;
let updating = Promise.resolve();

// Updates take turns, as each goes on from the one before.
function refresh() {
  const progress = () => fill($("#status"), `Reading the trace: ${count(trace.steps.size, "step")}…`);
  updating = updating
    .then(async () => {
      if (await trace.update(progress)) showTrace();
      $("#trouble").hidden = true;
    })
    .catch((error) => {
      if ($("#trouble").textContent !== error.message) fill($("#trouble"), error.message);
      $("#trouble").hidden = false;
    });
  return updating;
}

async function follow() {
  if (!document.hidden) await refresh();
  setTimeout(follow, POLL_MS);
}

function showTrace() {
  const { branches, steps, workspace } = trace;
  document.title = `${workspace} · Forkback`;
  fill($("#workspace"), workspace);
  fill($("#status"), `${count(steps.size, "step")} · ${count(branches.size, "branch", "branches")}`);
  for (const way of ["undo", "redo"]) {
    Object.assign($(`#${way}`), { disabled: !trace[way], title: trace[way] ? `${way}: ${trace[way]}` : "" });
  }
  $("#compare").disabled = branches.size < 2;
  const choices = ["Go to…", ...branches.keys()];
  if ($("#go").textContent !== choices.join("")) fill($("#go"), choices.map((name) => el("option", name)));
  if (compared?.some((name) => !branches.has(name))) compared = null;

  graph.show([...steps.values()].filter((step) => $("#behind").checked || !step.behind));
  if (!graph.has(graph.selected)) {
    graph.selected = null;
    graph.select(linkedStep() ?? graph.rows[0]);
  }
  showPanel();
}

function linkedStep() {
  const start = location.hash.slice(1);
  return start ? graph.rows.find((step) => step.id.startsWith(start)) : undefined;
}

// A held arrow key passes many steps, and only the one that it stops at is read.
function onSelect(isPassing) {
  compared = null;
  clearTimeout(settling);
  if (isPassing) settling = setTimeout(showPanel, SETTLE_MS);
  else showPanel();
}

// The panel is drawn again only if its subject changed, so that new steps disturb no reading.
function showPanel() {
  const step = graph.selected;
  const subject = compared?.map((name) => `${name} ${trace.branches.get(name).id}`).join() ?? step;
  set($("#compare"), { "aria-pressed": Boolean(compared) });
  document.body.classList.toggle("comparing", Boolean(compared));
  if (subject === shown) {
    if (step && !compared) fill($(".names", panel), stepNames(trace, step));
    return;
  }
  shown = subject;
  if (compared) {
    const focused = document.activeElement.id;
    const content = el("div", comparePanel(trace, compared, compare));
    // The reader keeps their place while the diff of a moving branch is read again.
    content.style.minHeight = `calc(100% + ${panel.scrollTop}px)`;
    fill(panel, content);
    document.getElementById(focused)?.focus();
  } else if (step) {
    fill(panel, stepPanel(trace, step)).scrollTop = 0;
    history.replaceState(null, "", `#${short(step)}`);
  } else {
    const commands = [el("code", "forkback exec"), " or ", el("code", "forkback run")];
    fill(panel, el("p.empty", "There are no steps yet. ", commands, " makes the first, and it shows here at once."));
  }
}

function compare(pair) {
  compared = pair;
  panel.scrollTop = 0;
  // Without this, a link to the selected step would be no change of address, and do nothing.
  history.replaceState(null, "", pair ? "#" : location.hash);
  showPanel();
}

function toggleCompare() {
  const names = [...trace.branches.keys()];
  if (compared || names.length < 2) return compare(null);
  const left = names.includes("main") ? "main" : names[0];
  const wanted = [...graph.selected.names, graph.selected.branch, ...names];
  compare([left, wanted.find((name) => name !== left && names.includes(name))]);
}

const SHORTCUTS = {
  f: () => askFork(graph.selected),
  r: () => askRevert(graph.selected),
  c: toggleCompare,
  "/": () => $("#find").select(),
  Escape: () => compared && compare(null),
};

document.onkeydown = (event) => {
  const isTyping = event.target.matches("input, select") || $("dialog[open]");
  if (event.ctrlKey || event.metaKey || event.altKey || isTyping) return;
  if (graph.selected && event.key in SHORTCUTS) {
    event.preventDefault();
    SHORTCUTS[event.key]();
  }
};
$("#find").onkeydown = ({ key, shiftKey, target }) => {
  const isMissing = key === "Enter" && !graph.find(target.value, shiftKey ? -1 : 1);
  target.setCustomValidity(isMissing ? "No step has this in its summary or its id." : "");
  target.reportValidity();
  if (key === "Escape") $("#graph").focus();
};
$("#go").onchange = ({ target }) => {
  graph.select(trace.branches.get(target.value));
  target.selectedIndex = 0;
  $("#graph").focus();
};
$("#behind").onchange = showTrace;
$("#compare").onclick = toggleCompare;
window.onhashchange = () => graph.select(linkedStep());

enableActions(trace, refresh);
$("#graph").focus();
follow();
