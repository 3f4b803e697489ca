// The branch graph. Only the rows in view exist as elements.

import { dollars, el, fill, set, short } from "./page.js";
import { layOut } from "./trace.js";

const ROW = 30;
const LANE = 16;
const SPARE_ROWS = 8;
const NAMES = 3;

export class Graph {
  rows = []; // Newest first.
  selected = null;
  #lanes = 0;

  constructor(element, trace, onSelect) {
    Object.assign(this, { element, trace, onSelect });
    this.sheet = element.firstElementChild;
    element.onscroll = () => this.#draw();
    new ResizeObserver(() => this.#draw()).observe(element);
    element.onkeydown = (event) => this.#key(event);
    // Not `click`, which is lost if a new step redraws the row while the button is down.
    this.sheet.onmousedown = (event) => {
      const y = event.clientY - this.sheet.getBoundingClientRect().top;
      this.select(this.rows[Math.floor(y / ROW)]);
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
    this.#draw();
  }

  has(step) {
    return Boolean(step) && this.rows[step.row] === step;
  }

  select(step, isPassing = false) {
    if (!this.has(step)) return;
    this.selected = step;
    const { scrollTop, clientHeight } = this.element;
    const top = step.row * ROW;
    const nearest = Math.min(top, Math.max(scrollTop, top + ROW - clientHeight));
    const isFar = Math.abs(nearest - scrollTop) > clientHeight;
    this.element.scrollTop = isFar ? top - clientHeight / 2 : nearest;
    this.#draw();
    this.onSelect(isPassing);
  }

  // Select the next step below (1) or above (-1) that has the text, and say whether any has.
  find(text, direction) {
    const { rows } = this;
    const wanted = text.trim().toLowerCase();
    for (let ahead = 1; ahead <= rows.length; ahead++) {
      const step = rows.at((this.selected.row + ahead * direction) % rows.length);
      const words = `${step.summary} ${step.names.join(" ")}`.toLowerCase();
      if (words.includes(wanted) || step.id.startsWith(wanted)) {
        this.select(step);
        return true;
      }
    }
    return false;
  }

  #key(event) {
    const { rows, selected } = this;
    if (!selected || event.ctrlKey || event.metaKey || event.altKey) return;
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
      this.select(targets[event.key], event.repeat);
    }
  }

  #draw() {
    const { scrollTop, clientHeight, clientWidth } = this.element;
    const first = Math.max(0, Math.floor(scrollTop / ROW) - SPARE_ROWS);
    const end = Math.ceil((scrollTop + clientHeight) / ROW) + SPARE_ROWS;
    const spacing = Math.min(LANE, clientWidth / 3 / this.#lanes); // Many lanes move closer.
    const x = (step) => LANE + step.lane * spacing;
    // Lines end just out of view, as a dashed one costs by its whole length.
    const y = (step) => (Math.max(first - 2, Math.min(step.row, end + 2)) - first + 0.5) * ROW;
    const inView = this.rows.slice(first, end);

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
    if (this.selected) set(this.element, { "aria-activedescendant": `step-${this.selected.id}` });
  }

  #row(step) {
    const row = el(
      `div.row.${step.behind ? "behind" : ""}`,
      names(this.trace, step, NAMES),
      el(`span.summary.${["user", "wrap_prompt"].includes(step.type) ? "asked" : ""}`, gist(step)),
      step.warning && el("span.tag.warning", step.warning),
      step.running !== (step.parents[0]?.running ?? 0) && el("span.running", `${step.running} running`),
      step.usage.cost !== undefined && el("span.cost", dollars(step.usage.cost)),
      el("code.id", short(step)),
    );
    return set(row, {
      id: `step-${step.id}`,
      role: "option",
      "aria-selected": step === this.selected,
      "aria-posinset": step.row + 1,
      "aria-setsize": this.rows.length,
    });
  }
}

export function names(trace, step, limit) {
  const tags = step.names.slice(0, limit).map((name) => el(`span.tag.${trace.colour(name)}`, name));
  return [tags, step.names.length > limit && el("span.tag", `+${step.names.length - limit}`)];
}

// A step's summary without its figures of tokens, which have a place of their own here.
export function gist(step, summary = step.summary) {
  return step.usage.input_tokens ? summary.replace(/ \([\d,]+ in, [^)]*\)/, "") : summary;
}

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
