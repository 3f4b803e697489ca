// The two layouts of a file's hunks.

import { el, spelled } from "./page.js";

function numbered(lines) {
  // A carriage return is shown only where some lines have one and others do not.
  const body = lines.filter((line) => "-+ ".includes(line[0]));
  const ending = body.every((line) => line.endsWith("\r")) ? "" : "␍";
  let old, now;
  return lines.map((line) => {
    const text = spelled(line.slice(1).replace(/\r$/, ending));
    if (line[0] === "-") return { kind: "minus", text, old: old++ };
    if (line[0] === "+") return { kind: "plus", text, now: now++ };
    if (line[0] === " ") return { kind: "same", text, old: old++, now: now++ };
    const hunk = /^@@ -(\d+),\d+ \+(\d+)/.exec(line);
    if (hunk) [old, now] = [Number(hunk[1]), Number(hunk[2])];
    return { kind: "hunk", text: line };
  });
}

const numberCell = (line, side) => el(`span.number.${line.kind}`, String(line[side] ?? ""));

function textCell({ kind, text = "" }) {
  const words = kind === "same" ? text : text.trimEnd();
  return el(`span.text.${kind}`, words, words !== text && el("span.space", text.slice(words.length)));
}

export function unified(lines) {
  const cells = numbered(lines).map((line) =>
    line.kind === "hunk" ? textCell(line) : [numberCell(line, "old"), numberCell(line, "now"), textCell(line)],
  );
  return el("div.diff.unified", cells);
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
  for (const line of numbered(lines)) {
    if (line.kind === "minus") waiting.push(line);
    else if (line.kind === "plus") cells.push(pair(waiting.shift(), line));
    else {
      flush();
      cells.push(line.kind === "hunk" ? textCell(line) : pair(line, line));
    }
  }
  flush();
  return el("div.diff.split", cells);
}
