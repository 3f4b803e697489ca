// Fork, revert, undo and redo, with their dialogs and reports.

import { $, button, call, count, el, fill, set, short } from "./page.js";
import { forkPoint } from "./trace.js";

let trace, refresh;

export function enableActions(shown, onChange) {
  [trace, refresh] = [shown, onChange];
  for (const way of ["undo", "redo"]) $(`#${way}`).onclick = () => undoOrRedo(way, trace[way]);
}

export function askFork(step) {
  let number = 1;
  while (trace.branches.has(`fork-${number}`)) number++;
  const name = $("#fork input");
  name.value = `fork-${number}`;
  ask("fork", step, () => ({ name: name.value.trim() }));
  name.select();
}

export function askRevert(step) {
  const choices = [...trace.branches].map(([name, head]) => {
    const base = forkPoint(head, step);
    const left = head.depth - (base?.depth ?? 0);
    const effect = head === step ? "is here already" : `leaves ${count(left, "step")} behind`;
    const rank = 4 * (head !== step) * (base === step || step.behind) + 2 * (name === step.branch);
    return { rank, option: set(el("option", `${name} (${effect})`), { value: name }) };
  });
  choices.sort((one, other) => other.rank - one.rank);
  const branch = fill($("#revert select"), choices.map((choice) => choice.option));
  branch.selectedIndex = 0;
  ask("revert", step, () => ({ branch: branch.value }));
}

// The dialog stays open with the error if its operation fails.
function ask(operation, step, answers) {
  const dialog = $(`#${operation}`);
  const [cancel, confirm] = dialog.querySelectorAll("button");
  const problem = fill($(".error", dialog));
  fill($("code", dialog), short(step));
  cancel.onclick = () => dialog.close();
  dialog.onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    try {
      const before = trace.undo;
      const done = await call(operation, { step: step.id, ...answers() }, "POST");
      dialog.close();
      await refresh();
      const title = trace.undo; // It is only offered if it is this operation's own.
      const isOwn = title !== before && title?.startsWith(operation) && title.includes(short(step));
      report(done, isOwn && button("Undo", () => undoOrRedo("undo", title)));
    } catch (error) {
      if (dialog.open) fill(problem, error.message);
      else reportFailure(error);
    }
    confirm.disabled = false;
  };
  dialog.showModal();
}

async function undoOrRedo(way, title) {
  try {
    report(await call(way, { title }, "POST"));
  } catch (error) {
    reportFailure(error);
  }
  await refresh();
}

const reportFailure = (error) => report({ summary: el("span.error", error.message) });

// A report with notices stays until it is dismissed. Any other gives way to the next.
function report({ summary, notices = [] }, offer) {
  for (const passing of document.querySelectorAll(".report:not(:has(.remark))")) passing.remove();
  const card = el(
    "div.report",
    el("div.heading", el("p", summary), offer, button("Dismiss", () => card.remove())),
    notices.map((notice) => el("p.remark", notice)),
  );
  $("#reports").prepend(card);
}
