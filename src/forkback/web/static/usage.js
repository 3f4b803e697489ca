// What steps cost, with the subagents that they started.

import { count, dollars, el, number } from "./page.js";

// Each row is a label with some steps. The last row must hold the steps of all the others.
export function usageTable(trace, rows) {
  const withSubagents = rows.map(([label, steps]) => [label, [...steps, ...trace.delegated(steps)]]);
  const calls = withSubagents.at(-1)[1].filter(({ usage }) => usage.input_tokens || usage.output_tokens || usage.cost);
  if (!calls.length) return null;
  const delegated = trace.delegated(rows.at(-1)[1]);
  const unpriced = calls.filter(({ usage }) => usage.cost === undefined).length;
  const titles = ["Cost", "Tokens in", "Cached", "Out"].map((title) => el("th", title));
  return [
    el(
      "table.usage",
      el("tr", el("td"), titles),
      withSubagents.map(row),
      delegated.length > 0 && row(["of which subagents", delegated]),
    ),
    unpriced > 0 && el("p.note", `The cost leaves out ${count(unpriced, "model call")} of unknown price.`),
  ];
}

function row([label, steps]) {
  const total = {};
  for (const { usage } of steps) for (const key in usage) total[key] = (total[key] ?? 0) + usage[key];
  const { cost, input_tokens = 0, cached_tokens = 0, output_tokens = 0 } = total;
  const share = input_tokens > 0 && el("small", ` ${Math.floor((100 * cached_tokens) / input_tokens)}%`);
  const tokens = [number(input_tokens), [number(cached_tokens), share], number(output_tokens)];
  const cells = [dollars(cost), ...(input_tokens || output_tokens ? tokens : tokens.fill("–"))];
  return el("tr", el("th", label), cells.map((cell) => el("td", cell)));
}
