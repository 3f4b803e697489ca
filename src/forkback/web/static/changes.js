// The files that differ between two steps. Each diff is read when its file is opened.

import { call, count, el, later } from "./page.js";

const OPEN_AT_FIRST = 6;

export async function changes(old, step, layout) {
  const between = { old: old.id, new: step.id };
  const found = await call("changes", between);
  const files = found.files.map(({ path, key, how }, index) => {
    const file = el("details.file", el("summary", el("code", path), el(`span.${how}`, how)));
    const load = () => file.append(later(el("div"), diff({ ...between, key }, layout)));
    file.addEventListener("toggle", load, { once: true });
    file.open = index < OPEN_AT_FIRST;
    return file;
  });
  return [
    el("h3", found.count ? count(found.count, "changed file") : "No changed files"),
    files,
    found.notes.map((note) => el("p.note", note)),
  ];
}

async function diff(query, layout) {
  const { lines, note } = await call("patch", query);
  return [el(`div.diff.${layout.name}`, layout(numbered(lines))), note && el("p.note", note)];
}

function numbered(lines) {
  let old, now;
  return lines.map((line) => {
    const text = line.slice(1);
    if (line[0] === "-") return { kind: "minus", text, old: old++ };
    if (line[0] === "+") return { kind: "plus", text, now: now++ };
    if (line[0] === " ") return { kind: "same", text, old: old++, now: now++ };
    const hunk = /^@@ -(\d+),\d+ \+(\d+)/.exec(line);
    if (hunk) [old, now] = [Number(hunk[1]), Number(hunk[2])];
    return { kind: "hunk", text: line };
  });
}

const numberCell = (line, side) => el(`span.number.${line.kind}`, String(line[side] ?? ""));
const textCell = (line) => el(`span.text.${line.kind}`, line.text);

export function unified(lines) {
  return lines.map((line) =>
    line.kind === "hunk" ? textCell(line) : [numberCell(line, "old"), numberCell(line, "now"), textCell(line)],
  );
}

export function split(lines) {
  const blank = { kind: "blank" };
  const pair = (left = blank, right = blank) => [
    [numberCell(left, "old"), textCell(left)],
    [numberCell(right, "now"), textCell(right)],
  ];
  const cells = [];
  const waiting = []; // Removed lines, each to face an added one if one comes.
  const flush = () => cells.push(waiting.splice(0).map((line) => pair(line)));
  for (const line of lines) {
    if (line.kind === "minus") waiting.push(line);
    else if (line.kind === "plus") cells.push(pair(waiting.shift(), line));
    else {
      flush();
      cells.push(line.kind === "hunk" ? textCell(line) : pair(line, line));
    }
  }
  flush();
  return cells;
}
