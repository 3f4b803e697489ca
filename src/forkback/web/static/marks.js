// What each row says of the files that its step changed. Only the rows in view are asked about.

import { el, set } from "./page.js";
import { get } from "./server.js";

const AT_ONCE = 60;

export class Marks {
  #known = new WeakMap();
  #isAsking = false;

  constructor(onArrival) {
    this.onArrival = onArrival;
  }

  async want(steps) {
    const missing = steps.filter((step) => !this.#known.has(step)).slice(0, AT_ONCE);
    if (this.#isAsking || !missing.length) return;
    this.#isAsking = true;
    // If this fails, the banner says why, and the next drawing asks again.
    const found = await get("marks", { steps: missing.map((step) => step.id) }).catch(() => null);
    this.#isAsking = false;
    if (!found) return;
    for (const [index, step] of missing.entries()) this.#known.set(step, found[index]);
    this.onArrival();
  }

  of(step) {
    return Object.entries(this.#known.get(step) ?? {}).map(([area, { count, files }]) => {
      const [{ path, how }] = files;
      const kind = area !== "system" && files.every((file) => file.how === how) ? how : "changed";
      const name = area === "system" ? "system" : path.match(/[^/]+\/?$/)[0];
      const rest = count > 1 && area !== "system" && el("small", ` +${count - 1}`);
      const listed = files.map((file) => `${file.how} ${file.path}`);
      const title = [...listed, ...(count > files.length ? [`and ${count - files.length} more`] : [])].join("\n");
      return set(el(`span.mark.${area}.${kind}`, el("span", name), rest), { title });
    });
  }
}
