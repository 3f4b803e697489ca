// The branch graph. Only the rows in view exist as elements.

import { dollars, el, fill, set, short } from "./page.js";
import { Marks } from "./marks.js";
import { layOut } from "./trace.js";

const ROW = 30;
const LANE = 16;
const SPARE_ROWS = 8;
const NAMES = 3;

export class Graph {
  rows = []; // Newest first.
  selected = null;
  matches = null; // While a search is shown, its steps by id.
  #lanes = 0;
  #marks = new Marks(() => this.draw());

  constructor(element, trace, onChoose) {
    Object.assign(this, { element, trace, onChoose });
    this.sheet = element.firstElementChild;
    element.onscroll = () => this.draw();
    new ResizeObserver(() => this.draw()).observe(element);
    // Not `click`, which is lost if a new step redraws the row while the button is down.
    this.sheet.onmousedown = (event) => {
      const y = event.clientY - this.sheet.getBoundingClientRect().top;
      this.#choose(this.rows[Math.floor(y / ROW)]);
      element.focus();
      event.preventDefault();
    };
  }

  // Show these steps, given oldest first. Unless it is at the top, the view stays on its rows.
  show(steps) {
    const { scrollTop } = this.element;
    const anchor = scrollTop > 0 && this.rows[Math.floor(scrollTop / ROW)];
    this.#lanes = layOut(steps);
    this.rows = steps.reverse();
    this.sheet.style.height = `${steps.length * ROW}px`;
    if (this.has(anchor)) this.element.scrollTop = anchor.row * ROW + (scrollTop % ROW);
    this.draw();
  }

  has(step) {
    return Boolean(step) && this.rows[step.row] === step;
  }

  // Mark a step, or none, and bring it into view.
  select(step) {
    this.selected = step;
    if (this.has(step)) {
      const { scrollTop, clientHeight } = this.element;
      const top = step.row * ROW;
      const nearest = Math.min(top, Math.max(scrollTop, top + ROW - clientHeight));
      const isFar = Math.abs(nearest - scrollTop) > clientHeight;
      this.element.scrollTop = isFar ? top - clientHeight / 2 : nearest;
    }
    this.draw();
  }

  #choose(step, isPassing = false) {
    if (!this.has(step)) return;
    this.select(step);
    this.onChoose(step, isPassing);
  }

  move(event) {
    const { rows } = this;
    const selected = this.has(this.selected) ? this.selected : { row: -1, parents: [] };
    const page = Math.floor(this.element.clientHeight / ROW);
    const by = (distance) => rows[Math.max(0, Math.min(rows.length - 1, selected.row + distance))];
    const targets = {
      ArrowUp: by(-1),
      ArrowDown: by(1),
      k: by(-1),
      j: by(1),
      PageUp: by(-page),
      PageDown: by(page),
      Home: rows[0],
      End: rows.at(-1),
      ArrowLeft: selected.parents[0],
      ArrowRight: selected.next,
    };
    if (event.key in targets) {
      event.preventDefault();
      this.#choose(targets[event.key], event.repeat);
    }
  }

  draw() {
    const { scrollTop, clientHeight, clientWidth } = this.element;
    const first = Math.max(0, Math.floor(scrollTop / ROW) - SPARE_ROWS);
    const end = Math.ceil((scrollTop + clientHeight) / ROW) + SPARE_ROWS;
    const spacing = Math.min(LANE, clientWidth / 3 / this.#lanes); // Many lanes move closer.
    const x = (step) => LANE + step.lane * spacing;
    // Lines end just out of view, as a dashed one costs by its whole length.
    const y = (step) => (Math.max(first - 2, Math.min(step.row, end + 2)) - first + 0.5) * ROW;
    const inView = this.rows.slice(first, end);

    this.#marks.want(inView);
    const lines = [];
    for (const step of this.rows.slice(0, end)) {
      for (const parent of step.parents) {
        if (parent.row < first) continue;
        const isMerge = parent !== step.parents[0];
        const d = edge(x(step), y(step), x(parent), y(parent), isMerge);
        lines.push(svg("path", { d, class: look(isMerge ? parent : step) }));
      }
    }
    const dots = inView.map((step) =>
      svg("circle", { cx: x(step), cy: y(step), r: step.names.length ? 5 : 3, class: look(step) }),
    );
    const picture = svg("svg", { height: inView.length * ROW, "aria-hidden": true });
    const view = el("div.view", inView.map(this.#row, this), fill(picture, lines, dots));
    view.style.top = `${first * ROW}px`;
    view.style.setProperty("--gutter", `${2 * LANE + (this.#lanes - 1) * spacing}px`);
    fill(this.sheet, view);
    set(this.element, { "aria-activedescendant": this.has(this.selected) ? `step-${this.selected.id}` : "" });
  }

  #row(step) {
    const row = el(
      `div.row.${step.behind ? "behind" : ""}.${this.matches && !(step.id in this.matches) ? "unmatched" : ""}`,
      names(this.trace, step, NAMES),
      el(`span.summary.${isPrompt(step) ? "asked" : ""}`, gist(step)),
      this.#marks.of(step),
      step.warning && el("span.tag.warning", step.warning),
      step.running !== (step.parents[0]?.running ?? 0) && el("span.running", `${step.running} running`),
      step.usage.cost !== undefined && el("span.cost", dollars(step.usage.cost)),
      el("code.id", short(step)),
    );
    return set(row, {
      id: `step-${step.id}`,
      title: gist(step),
      role: "option",
      "aria-selected": step === this.selected,
      "aria-posinset": step.row + 1,
      "aria-setsize": this.rows.length,
    });
  }
}

export const branchTag = (trace, name) => set(el(`span.tag.${trace.colour(name)}`, name), { title: name });

export function names(trace, step, limit) {
  const tags = step.names.slice(0, limit).map((name) => branchTag(trace, name));
  const rest = step.names.slice(limit);
  return [tags, rest.length > 0 && set(el("span.tag", `+${rest.length}`), { title: rest.join("\n") })];
}

// A step's summary without its figures of tokens, which have a place of their own here.
export function gist(step, summary = step.summary) {
  return step.usage.input_tokens ? summary.replace(/ \([\d,]+ in, [^)]*\)/, "") : summary;
}

export const isPrompt = (step) => step.type === "user" || step.type === "wrap_prompt";

const look = (step) => (step.behind ? "behind" : step.colour);

function svg(tag, attributes) {
  return set(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
}

// From a step down to its parent. A fork bends at the bottom, and a merge at the top.
function edge(x1, y1, x2, y2, isMerge) {
  const top = isMerge ? y1 : y2 - ROW;
  const middle = top + ROW / 2;
  return `M${x1} ${y1}V${top}C${x1} ${middle} ${x2} ${middle} ${x2} ${top + ROW}V${y2}`;
}
