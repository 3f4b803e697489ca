// Asking for an operation, doing it once, and reporting what it did.

import { $, button, el, fill, remarks } from "./page.js";
import { post, Unreachable } from "./server.js";

const UNSURE = "The viewer's server did not answer, so this may or may not have been done. Check the graph.";

// The page sets these: its copy of the trace, how to bring that up to date, and how to undo.
export const context = { trace: null, refresh: null, undo: null };
let isWorking = false;

// The second half of a double click, or a held key, would land on whatever came next.
for (const type of ["mousedown", "click", "keydown"]) {
  const isEcho = (event) =>
    type === "keydown"
      ? event.repeat && ["Enter", " "].includes(event.key) && !event.target.matches("#find")
      : event.detail > 1 && event.target.closest("button, #graph");
  const swallow = (event) => {
    if (!isEcho(event)) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener(type, swallow, { capture: true });
}

// Do an operation unless one is under way, and report it. A failure is thrown, once the page is
// up to date.
export async function perform(route, values) {
  if (isWorking) return;
  isWorking = true;
  document.body.classList.add("working");
  let done;
  try {
    done = await post(route, values);
    $("dialog[open]")?.close();
  } catch (error) {
    throw error instanceof Unreachable ? new Error(UNSURE) : error;
  } finally {
    await context.refresh();
    isWorking = false;
    document.body.classList.remove("working");
  }
  // This comes last, as a click on its Undo would be ignored until now.
  report(done.report, done.undo && button("Undo", () => context.undo(done.undo), "offer"));
}

// Open a dialog whose button calls `act`. If that fails, it stays open with the error.
export function ask(dialog, act) {
  const problem = fill($(".problem", dialog));
  $("menu [type=button]", dialog).onclick = () => dialog.close();
  dialog.onsubmit = (event) => {
    event.preventDefault();
    fill(problem);
    act().catch((error) => (dialog.open ? fill(problem, error.message) : reportFailure(error)));
  };
  dialog.showModal();
}

export const reportFailure = (error) => report({ summary: el("span.error", error.message) });

// A report with notices stays until it is dismissed, though without its offer. Any other gives way.
function report({ summary, notices = [] }, offer) {
  for (const passing of document.querySelectorAll(".report:not(:has(.remark)), .report .offer")) passing.remove();
  const dismiss = button("Dismiss", () => card.remove());
  const card = el("div.report", el("div.heading", el("p", summary), offer, dismiss), remarks(notices));
  $("#reports").prepend(card);
}
