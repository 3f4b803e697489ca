// Keeps the page in step with the store and with its address, and wires its controls.

import { askFork, askRevert, undoOrRedo, updateRevert } from "./actions.js";
import { ofComparison, ofStep, wanted } from "./address.js";
import { comparePanel } from "./compare.js";
import { context } from "./dialog.js";
import { filePanel } from "./file.js";
import { Graph } from "./graph.js";
import { $, count, el, fill, link, set } from "./page.js";
import { Search } from "./search.js";
import { stepPanel } from "./step.js";
import { Trace } from "./trace.js";

const POLL_MS = 300;
const SETTLE_MS = 100;
const PATIENCE_MS = 3000;
const HANGS = "The viewer's server is not answering, so this page may be out of date.";

const trace = new Trace();
const graph = new Graph($("#graph"), trace, onChoose);
const search = new Search(trace, graph);
const panel = $("#panel");
let shown = {}; // The panel's view, with its subject: a step, or else the address.
let settling;
let updating = Promise.resolve();

// Updates take turns, as each goes on from the one before.
function refresh() {
  updating = updating.then(async () => {
    let waiting;
    const wait = () => {
      clearTimeout(waiting);
      waiting = setTimeout(showTrouble, PATIENCE_MS, HANGS);
    };
    const onProgress = () => {
      wait();
      fill($("#status"), `Reading the trace: ${count(trace.steps.size, "step")}…`);
    };
    wait();
    try {
      if (await trace.update(onProgress)) showTrace();
      showTrouble("");
    } catch (error) {
      showTrouble(error.message);
    }
    clearTimeout(waiting);
  });
  return updating;
}

// When the server is back, whatever failed meanwhile is read again.
function showTrouble(text) {
  const banner = $("#trouble");
  if (banner.textContent === text) return;
  fill(banner, text).hidden = !text;
  if (text) return;
  for (const again of document.querySelectorAll("button.again")) again.click();
  graph.draw();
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
    Object.assign($(`#${way}`), { disabled: !trace[way], title: trace[way] ? `${way}: ${trace[way].title}` : "" });
  }
  $("#compare").disabled = !branches.size;
  search.offerBranches();
  updateRevert();
  graph.show([...steps.values()].filter((step) => $("#behind").checked || !step.behind));
  showAddress();
}

// A held arrow key passes many steps, and only the one that it stops at is read.
function onChoose(step, isPassing) {
  const show = () => {
    settling = null;
    history.replaceState(null, "", ofStep(step));
    showAddress();
  };
  clearTimeout(settling);
  if (isPassing) settling = setTimeout(show, SETTLE_MS);
  else show();
}

function showAddress() {
  if (settling || !trace.cursor.version) return;
  if (wanted().step === "" && graph.rows.length) history.replaceState(null, "", ofStep(graph.rows[0]));
  const { step: start, file, compare } = wanted();
  set($("#compare"), { "aria-pressed": Boolean(compare) });
  document.body.classList.toggle("comparing", Boolean(compare));
  if (compare) return showView(location.hash, () => comparePanel(trace, compare, stopComparing));
  if (file !== undefined) return showView(location.hash, () => filePanel(trace, file));
  const found = start ? [...trace.steps.values()].filter((step) => step.id.startsWith(start)) : [];
  const step = found.length === 1 ? found[0] : null;
  if (step !== graph.selected || step !== shown.subject) graph.select(step);
  if (step) showView(step, () => stepPanel(trace, step));
  else showView(`${start} ${found.length}`, () => ({ element: el("p.empty", absence(start, found)), update() {} }));
}

function absence(start, found) {
  if (!start) {
    const commands = [el("code", "forkback exec"), " or ", el("code", "forkback run")];
    return ["There are no steps yet. ", commands, " makes the first, and it shows here at once."];
  }
  const cause = found.length
    ? ["More than one step begins with ", el("code", start), ". "]
    : ["There is no step ", el("code", start), ". Either gc removed it, or it is of another workspace. "];
  return [cause, link("Go to the latest step.", "#")];
}

// A view is made again only if its subject changed, so that new steps disturb no reading.
function showView(subject, make) {
  if (subject !== shown.subject) {
    const focused = document.activeElement.id;
    shown = { subject, ...make() };
    fill(panel, shown.element).scrollTop = 0;
    document.getElementById(focused)?.focus();
  }
  shown.update();
}

function stopComparing() {
  location.hash = graph.selected ? ofStep(graph.selected) : "";
}

// An attempt is compared with its fellows, and any other branch with main.
function toggleCompare() {
  if (wanted().compare) return stopComparing();
  const names = [...trace.branches.keys()];
  const step = graph.selected ?? graph.rows[0];
  const near = [...step.names, step.branch, ...names].filter((name) => trace.branches.has(name));
  const family = /^.+\/(?=\d+$)/.exec(near[0])?.[0];
  const fellows = names.filter((name) => /^.+\/(?=\d+$)/.exec(name)?.[0] === family);
  const first = names.includes("main") ? "main" : names[0];
  const pair = [first, near.find((name) => name !== first)].filter(Boolean);
  location.hash = ofComparison(family && fellows.length > 1 ? fellows : pair);
}

const ON_GRAPH = {
  f: () => graph.selected && askFork(graph.selected),
  r: () => graph.selected && askRevert(graph.selected),
  c: toggleCompare,
  g: () => $("#go").select(),
  "/": () => $("#find").select(),
};
const ON_COMPARISON = { c: stopComparing, Escape: stopComparing };

document.onkeydown = (event) => {
  const isTyping = event.target.matches("input:not([type=checkbox]), select") || $("dialog[open]");
  if (event.ctrlKey || event.metaKey || event.altKey || isTyping || !trace.branches.size) return;
  const shortcut = (wanted().compare ? ON_COMPARISON : ON_GRAPH)[event.key];
  // After a click on the panel's text, the keys scroll that.
  const isReading = event.target.closest("#panel") && !event.target.matches("button, a, summary");
  if (shortcut) {
    event.preventDefault();
    shortcut();
  } else if (!wanted().compare && !isReading) graph.move(event);
};
for (const way of ["undo", "redo"]) $(`#${way}`).onclick = () => undoOrRedo(way, trace[way]);
$("#behind").onchange = showTrace;
$("#compare").onclick = toggleCompare;
window.onhashchange = showAddress;

Object.assign(context, { trace, refresh, undo: (operation) => undoOrRedo("undo", operation) });
$("#graph").focus();
follow();
