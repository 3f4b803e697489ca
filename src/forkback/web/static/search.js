// The two boxes above the graph: finding steps, and going to a branch.

import { ofStep } from "./address.js";
import { $, count, el, fill, option } from "./page.js";
import { get } from "./server.js";

const has = (name, text) => name.toLowerCase().includes(text.toLowerCase());

export class Search {
  #asked = ""; // The text that the graph's matches are for, with the version of the trace.

  constructor(trace, graph) {
    Object.assign(this, { trace, graph });
    $("#find").onkeydown = ({ key, shiftKey }) => {
      if (key === "Enter") this.#next(shiftKey ? -1 : 1).catch((error) => this.#say(el("span.error", error.message)));
      if (key === "Escape") graph.element.focus();
    };
    $("#find").oninput = () => this.#clear();
    $("#go").onkeydown = ({ key }) => {
      if (key === "Enter") this.#go();
      if (key === "Escape") graph.element.focus();
    };
    // Typing must not go anywhere yet, as one name may begin another. A pick from the list does.
    $("#go").oninput = ({ inputType }) => {
      this.#clear();
      if (!inputType || inputType === "insertReplacementText") this.#go();
    };
  }

  offerBranches() {
    const names = [...this.trace.branches.keys()];
    if ($("#branches").textContent !== names.join("")) fill($("#branches"), names.map((name) => option(name)));
  }

  #go() {
    const typed = $("#go").value.trim();
    if (!typed) return;
    const names = [...this.trace.branches.keys()];
    const found = names.includes(typed) ? [typed] : names.filter((name) => has(name, typed));
    if (found.length !== 1) {
      const subject = found.length ? `${found.length} names of branches have` : "No branch's name has";
      return this.#say(`${subject} “${typed}”.`);
    }
    $("#go").value = "";
    this.#clear();
    location.hash = ofStep(this.trace.branches.get(found[0]));
    this.graph.element.focus();
  }

  // Select the next match below (1) or above (-1).
  async #next(direction) {
    const { graph, trace } = this;
    const text = $("#find").value.trim();
    if (!text) return;
    const question = `${trace.cursor.version} ${text}`;
    if (question !== this.#asked) {
      this.#say("Searching…");
      const found = await get("search", { text });
      if ($("#find").value.trim() !== text) return;
      for (const step of trace.steps.values()) {
        if (step.names.some((name) => has(name, text))) found[step.id] ??= `the head of ${step.names.join(", ")}`;
        if (text.length >= 4 && step.id.startsWith(text)) found[step.id] ??= "its id";
      }
      [graph.matches, this.#asked] = [found, question];
      graph.draw();
    }
    const steps = graph.rows.filter((step) => step.id in graph.matches);
    const hidden = Object.keys(graph.matches).filter((id) => trace.steps.has(id)).length - steps.length;
    const aside = hidden > 0 && ` Tick “Left behind” for ${count(hidden, "hidden match", "hidden matches")}.`;
    if (!steps.length) return this.#say(aside || "No step has this in its words, its output or its changed paths.");
    const row = graph.has(graph.selected) ? graph.selected.row : -1;
    const step =
      direction > 0
        ? (steps.find((each) => each.row > row) ?? steps[0])
        : (steps.findLast((each) => each.row < row) ?? steps.at(-1));
    graph.select(step); // The new address is shown only later, and the next Enter may come first.
    location.replace(ofStep(step));
    this.#say(el("b", `${steps.indexOf(step) + 1} of ${steps.length}`), " ", el("code", graph.matches[step.id]), aside);
  }

  #clear() {
    [this.graph.matches, this.#asked] = [null, ""];
    this.#say();
    this.graph.draw();
  }

  #say(...words) {
    fill($("#found"), words);
  }
}
