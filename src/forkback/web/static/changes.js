// The files that differ between two sides. Each diff is read when its file is opened.

import { ofFile } from "./address.js";
import { unified } from "./diff.js";
import { count, el, later, link, number } from "./page.js";
import { get } from "./server.js";

const OPEN_AT_FIRST = 6;
const OTHER_AREAS = {
  git: ["Git's own files", "Apply leaves these out."],
  ignored: ["Ignored by Git", "Apply leaves these out, unless you include them."],
  system: ["Outside the workspace", "These stay in the branch."],
};

export async function changes(old, step, layout) {
  const between = { old: old.id, new: step.id };
  const { project, ...others } = await get("changes", between);
  const areas = Object.entries(OTHER_AREAS).filter(([area]) => others[area].count);
  // Other files stay closed, as they may hold secrets. A directory opens only to a summary.
  const isSummary = ({ path, how }) => path.endsWith(".git/") || (how === "removed" && path.endsWith("/"));
  return [
    project.count > 0 && el("h3", count(project.count, "changed file")),
    !project.count && !areas.length && el("h3", "No changed files"),
    listing(project, between, layout, () => true),
    areas.map(([area, [title, remark]]) => [
      el("h3", title, el("span.note", remark)),
      listing(others[area], between, layout, isSummary),
    ]),
  ];
}

function listing(found, between, layout, isOpen) {
  const rest = found.count - found.files.length;
  const row = (file, index) => {
    const open = index < OPEN_AT_FIRST && isOpen(file);
    return fileRow(file, between, { layout, open, after: link("History", ofFile(file.key)) });
  };
  return [found.files.map(row), rest > 0 && el("p.note", `And ${number(rest)} more, which the search can find.`)];
}

// A file that opens to its diff. `before` and `after` stand on either side of its path.
export function fileRow({ path, key, how }, between, { layout = unified, open = false, before, after }) {
  const row = el("details.file", el("summary", before, el("code", path), after, el(`span.how.${how}`, how)));
  const read = () => row.append(later(el("div"), () => content(between, key, layout)));
  row.addEventListener("toggle", read, { once: true });
  row.open = open;
  return row;
}

export async function content(between, key, layout = unified) {
  const { lines, inside, remarks: said } = await get("patch", { ...between, key });
  const note = said.length > 0 && el("p.note", said.join(" "));
  if (!inside) return [note, layout(lines)];
  const files = el("details.inside", el("summary", "Its files"), listing(inside, between, layout, () => false));
  return [note, inside.count > 0 && files];
}
