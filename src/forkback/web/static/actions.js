// Fork, revert, undo and redo.

import { ask, context, perform, reportFailure } from "./dialog.js";
import { $, count, fill, option, short } from "./page.js";
import { askRewrite } from "./review.js";
import { forkPoint } from "./trace.js";

let reverting; // The step of the Revert dialog.

export function askFork(step) {
  let number = 1;
  while (context.trace.branches.has(`fork-${number}`)) number++;
  const name = $("#fork input");
  name.value = `fork-${number}`;
  fill($("#fork code"), short(step));
  ask($("#fork"), () => perform("fork", { step: step.id, name: name.value.trim() }));
  name.select();
}

export function askRevert(step) {
  reverting = step;
  const branch = fill($("#revert select"));
  fill($("#revert code"), short(step));
  ask($("#revert"), async () => {
    const head = context.trace.branches.get(branch.value);
    if (!head) throw new Error(`There is no branch ${branch.value} any more.`);
    await perform("revert", { step: step.id, branch: branch.value, head: head.id });
  });
  updateRevert();
}

// Count again what each branch would leave behind. The user's choice stays, even if its branch went.
export function updateRevert() {
  if (!$("#revert").open) return;
  const { branches, steps } = context.trace;
  const step = steps.get(reverting.id) ?? reverting;
  const choices = [...branches].map(([name, head]) => {
    const base = forkPoint(head, step);
    const left = head.depth - (base?.depth ?? 0);
    const effect = head === step ? "is here already" : `leaves ${count(left, "step")} behind`;
    const rank = 4 * (head !== step) * (base === step || step.behind) + 2 * (name === step.branch);
    return { rank, element: option(name, `${name} (${effect})`) };
  });
  choices.sort((one, other) => other.rank - one.rank);
  const select = $("#revert select");
  const chosen = select.value || choices[0]?.element.value;
  fill(select, choices.map((choice) => choice.element), !branches.has(chosen) && option(chosen, `${chosen} (is gone)`));
  select.value = chosen;
}

export function undoOrRedo(way, operation) {
  if (operation.writes_workspace) askRewrite(way, operation);
  else perform(way, { number: operation.number }).catch(reportFailure);
}
