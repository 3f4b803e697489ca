// The page's copy of the trace, and where each step stands in the graph.

import { get } from "./server.js";

const COLOURS = 8;
const GIVE_UP_MS = 60_000; // A tunnel can lose a request without closing it.

export class Trace {
  constructor() {
    this.#forget();
  }

  #forget() {
    this.steps = new Map(); // Oldest first.
    this.branches = new Map();
    this.colours = new Map();
    this.cursor = { after: "", version: "" };
    this.commits = 0;
  }

  // Read what is new, and say whether anything was.
  async update(onProgress) {
    for (;;) {
      const page = await get("graph", this.cursor, AbortSignal.timeout(GIVE_UP_MS));
      if (!page) return false;
      if (page.skipped !== this.commits) {
        this.#forget(); // `gc` has removed commits.
        continue;
      }
      for (const step of page.steps) this.#add(step);
      this.commits += page.read;
      this.cursor = { after: page.after, version: page.version ?? "" };
      if (page.version) {
        this.#name(page);
        return true;
      }
      onProgress();
    }
  }

  // The steps of the subagents that these steps started, and of those that they started in turn.
  delegated(steps) {
    const own = new Set(steps);
    const isOurs = (step) => Boolean(step?.subagent) && (own.has(step.subagent.caller) || isOurs(step.subagent.caller));
    return [...this.steps.values()].filter((step) => !own.has(step) && isOurs(step));
  }

  colour(branch) {
    if (!this.colours.has(branch)) this.colours.set(branch, `c${this.colours.size % COLOURS}`);
    return this.colours.get(branch);
  }

  #add(step) {
    step.parents = step.parents.map((id) => this.steps.get(id));
    step.colour = this.colour(step.branch);
    step.depth = (step.parents[0]?.depth ?? 0) + 1;
    const [parent] = step.parents;
    if (step.type === "subagent") {
      // Its cost goes to the next step of the branch that started it, and until then to the last.
      step.subagent = { branch: step.branch, caller: parent };
      if (parent) (parent.started ??= []).push(step.subagent);
    } else if (parent) {
      if (parent.branch === step.branch) step.subagent = parent.subagent;
      for (const each of parent.started ?? []) {
        if (each.caller === parent && each.branch.startsWith(`${step.branch}/`)) each.caller = step;
      }
    }
    this.steps.set(step.id, step);
  }

  #name({ branches, workspace, undo, redo }) {
    Object.assign(this, { workspace, undo, redo });
    this.branches = new Map(branches.map(([name, id]) => [name, this.steps.get(id)]));
    const steps = [...this.steps.values()];
    for (const step of steps) {
      step.names = [];
      step.behind = true;
    }
    for (const [name, head] of this.branches) {
      head.names.push(name);
      head.behind = false;
    }
    for (const step of steps.reverse()) {
      if (!step.behind) for (const parent of step.parents) parent.behind = false;
    }
  }
}

// The steps along first parents from `head` back to `base`, which is left out.
export function since(base, head) {
  const steps = [];
  for (let step = head; step && step !== base; step = step.parents[0]) steps.push(step);
  return steps;
}

// The newest step that both follow from along first parents, if there is one.
export function forkPoint(one, other) {
  while (one && other && one !== other) {
    if (one.depth > other.depth) one = one.parents[0];
    else other = other.parents[0];
  }
  return one && other;
}

// Give each step a `row` and a `lane`, and count the lanes. Takes the steps oldest first, and
// hands out lanes in that order, so that new work does not shift the old.
export function layOut(steps) {
  for (const [index, step] of steps.entries()) {
    step.row = steps.length - 1 - index;
    step.next = null;
    const [parent] = step.parents;
    if (parent && (!parent.next || claim(step) > claim(parent.next))) parent.next = step;
  }
  const lines = [];
  for (const step of steps) {
    const [parent, ...merged] = step.parents;
    const carriesOn = parent?.next === step && parent.branch === step.branch;
    step.line = carriesOn ? parent.line : { bottom: (parent ?? step).row };
    if (!carriesOn) lines.push(step.line);
    for (const each of [step, ...merged]) each.line.top = step.row;
  }
  const tops = [];
  for (const line of lines.sort((one, other) => other.bottom - one.bottom)) {
    const free = tops.findIndex((top) => top > line.bottom);
    line.lane = free < 0 ? tops.length : free;
    tops[line.lane] = line.top;
  }
  for (const step of steps) step.lane = step.line.lane;
  return tops.length;
}

// Of the steps that follow one, that with the highest claim carries its line on.
const claim = (step) => 2 * (step.branch === step.parents[0].branch) + !step.behind;
