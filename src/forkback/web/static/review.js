// The operations that write files: apply, merge, and the undo or redo of an apply. The dialog lists
// the files first, and the server then writes nothing but what was listed.

import { fileRow } from "./changes.js";
import { ask, context, perform } from "./dialog.js";
import { $, button, count, el, fill, load, option, remarks, set } from "./page.js";
import { post } from "./server.js";

const AT_ONCE = 200;
const OPEN_AT_FIRST = 3;

export function askApply(revision) {
  const ignored = checkbox();
  review({
    route: "apply",
    verb: "Apply",
    title: ["Apply ", el("code", revision)],
    lead: "This writes to your own files, around your edits. Undo takes it back.",
    setting: el("label.check", ignored, "Include what Git ignores (--all)"),
    values: () => ({ revision, ignored: ignored.checked }),
    sides: () => ["my files", revision],
    inPart: true,
  });
}

export function askMerge(revision) {
  const names = [...context.trace.branches.keys()].filter((name) => name !== revision);
  const into = el("select", names.map((name) => option(name)));
  // An attempt's name begins with that of the branch that it was made for.
  const home = names.findLast((name) => revision.startsWith(`${name}/`));
  into.value = home ?? (names.includes("main") ? "main" : names[0]);
  review({
    route: "merge",
    verb: "Merge",
    title: ["Merge ", el("code", revision)],
    lead: [
      "This changes a branch, not your own files. Besides the files below, it brings Git's commits, ",
      "what Git ignores, and what was written outside the workspace.",
    ],
    setting: el("label", "Into", into),
    values: () => ({ revision, into: into.value }),
    sides: () => [into.value, revision],
    obstacle: !names.length && "There is no other branch to merge into.",
  });
}

export function askRewrite(way, { number, title }) {
  const verb = way === "undo" ? "Undo" : "Redo";
  review({
    route: way,
    verb,
    title: [`${verb} `, el("code", title)],
    lead: "This writes to your own files, around your edits.",
    values: () => ({ number }),
  });
}

const checkbox = () => set(el("input"), { type: "checkbox" });

function review({ route, verb, title, lead, setting, values, sides, inPart, obstacle }) {
  const dialog = $("#review");
  const [body, confirm] = [el("div"), $("[type=submit]", dialog)];
  const leftOut = new Set(); // The keys of the files that the user has unticked.
  let preview; // It is null while there is none that could be confirmed.
  let choice = null;
  let asked = 0;

  const chosen = () => Object.entries(preview?.files ?? {}).filter(([, file]) => !leftOut.has(file.key));

  function updateButton() {
    const isUnsettled = !choice && preview?.conflicts.some((file) => !leftOut.has(file.key));
    const files = chosen().length;
    const isEmptyChoice = leftOut.size > 0 && !files;
    confirm.disabled = !preview || isUnsettled || isEmptyChoice;
    fill(confirm, verb, inPart && files > 0 && ` ${count(files, "file")}`);
  }

  async function read() {
    const mine = ++asked;
    preview = null;
    updateButton();
    if (obstacle) return el("p", obstacle);
    const found = await post(route, { ...values(), on_conflict: choice });
    if (mine !== asked || !body.isConnected) return null;
    if (found.report) return [el("p", found.report.summary), remarks(found.report.notices)];
    const files = withConflicts(found);
    for (const key of leftOut) if (!files.some((file) => file.key === key)) leftOut.delete(key);
    if (!found.obstacle) preview = found;
    updateButton();
    return [
      found.conflicts.length > 0 && conflictChoice(found.conflicts.length, sides(), choice, settle),
      found.obstacle && el("p.error", found.obstacle),
      fileList(files, found, inPart && !found.obstacle && leftOut, updateButton),
      remarks(found.notices),
    ];
  }

  const reload = () => load(body, () => read());

  function settle(side) {
    choice = side;
    reload();
  }

  async function write() {
    const files = chosen();
    const keys = leftOut.size ? files.map(([, file]) => file.key) : [];
    try {
      await perform(route, { ...values(), on_conflict: choice, keys, confirmed: files.map(([digest]) => digest) });
    } catch (error) {
      if (dialog.open) reload();
      throw error;
    }
  }

  if (setting) setting.onchange = () => settle(null);
  fill($("h2", dialog), title);
  fill($(".lead", dialog), el("p", lead), setting);
  fill($(".files", dialog), body);
  ask(dialog, write);
  reload();
}

// The conflicts come first. One that is settled for the side that is written to changes nothing.
function withConflicts({ files, conflicts }) {
  const written = Object.values(files);
  const [writtenKeys, conflictKeys] = [written, conflicts].map((list) => new Set(list.map((file) => file.key)));
  return [
    ...conflicts.map((file) => ({ ...file, stays: !writtenKeys.has(file.key) })),
    ...written.filter((file) => !conflictKeys.has(file.key)),
  ];
}

function conflictChoice(conflicts, [ours, theirs], choice, pick) {
  const labels = {
    ours: `Keep the version of ${ours}`,
    theirs: `Take the version of ${theirs}`,
    markers: "Write both between markers, for me to edit",
  };
  const radios = Object.entries(labels).map(([value, label]) => {
    const radio = Object.assign(el("input"), { type: "radio", name: "side", checked: value === choice });
    radio.onchange = () => pick(value);
    return el("label.check", radio, label);
  });
  const question = `${count(conflicts, "file conflicts", "files conflict")}. Where both sides changed the same thing:`;
  return el("fieldset", el("legend", question), radios);
}

// With a set in `leftOut`, each file can be unticked, which adds it to that.
function fileList(files, { old, new: now }, leftOut, onChange) {
  const ticks = new Map();
  function tick(keys, isChosen) {
    for (const key of keys) isChosen ? leftOut.delete(key) : leftOut.add(key);
    for (const [key, box] of ticks) box.checked = !leftOut.has(key);
    Object.assign(all, { checked: !leftOut.size, indeterminate: leftOut.size > 0 && leftOut.size < files.length });
    onChange();
  }
  const all = set(checkbox(), { "aria-label": "All files" });
  all.onchange = () => tick(files.map((file) => file.key), all.checked);

  function row(file, index) {
    const box = leftOut && set(checkbox(), { "aria-label": file.path });
    if (box) {
      box.checked = !leftOut.has(file.key);
      box.onchange = () => tick([file.key], box.checked);
      ticks.set(file.key, box);
    }
    if (file.stays) {
      const verdict = el("span.how.conflict", "conflict, stays as it is");
      return el("div.file", el("p.stays", box, el("code", file.path), verdict));
    }
    const open = index < OPEN_AT_FIRST && (file.how === "conflict" || files.length <= OPEN_AT_FIRST);
    return fileRow(file, { old, new: now }, { before: box, open });
  }
  function rows(start) {
    const rest = files.length - start - AT_ONCE;
    const more = button(`Show more: ${count(rest, "other file")}`, () => more.replaceWith(rows(start + AT_ONCE)));
    const shown = files.slice(start, start + AT_ONCE).map((file, index) => row(file, start + index));
    return el("div", shown, rest > 0 && more);
  }

  const list = rows(0);
  if (leftOut) tick([], true);
  const title = files.length ? count(files.length, "file") : "No file of the project changes.";
  return [el("h3", leftOut && files.length > 1 && all, title), list];
}
