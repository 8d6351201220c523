// A table that sorts by any column, and keeps its rows from one update to the next.

import { element, setText } from "./dom.js";
import { text } from "./format.js";

const collator = new Intl.Collator(undefined, { numeric: true });

export class Table {
  #columns;
  #body = element("tbody");
  #rows = [];
  #limit = Infinity;
  #order = null;
  #lines = new Map();
  #isLast;
  #holder;

  /** A column has a title and `value(row)`, and may have `format(value, row)`, `tone(row)`, `isNumber`, `rank(row)` to sort by, `note(row)` for wide screens, and `open(row)`. */
  constructor(table, columns, isLast = () => false) {
    [this.#columns, this.#isLast, this.#holder] = [columns, isLast, table.parentElement];
    const headings = columns.map((column) => {
      const button = element("button", {}, column.title);
      const heading = element("th", { scope: "col", className: column.isNumber ? "number" : "" }, button);
      button.onclick = () => {
        const sign = this.#order?.column === column ? -this.#order.sign : column.isNumber ? -1 : 1;
        this.#order = { column, sign };
        for (const each of headings) each.removeAttribute("aria-sort");
        heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
        this.show(this.#rows, this.#limit);
      };
      return heading;
    });
    // A browser leaves a focused control where it is if only a sticky cell covers it.
    table.addEventListener("focusin", ({ target }) => target.scrollIntoView({ block: "nearest", inline: "nearest" }));
    table.append(element("thead", {}, element("tr", {}, ...headings)), this.#body);
  }

  /** A line belongs to one row's `id` or `version` for good, so the focus and a selection stay with it. */
  show(rows, limit = Infinity) {
    [this.#rows, this.#limit] = [rows, limit];
    const keyOf = (row) => row.id ?? row.version ?? row, before = this.#lines;
    const focused = this.#body.contains(document.activeElement) ? document.activeElement.closest("tr") : null;
    const sorted = this.#order ? [...rows].sort((a, b) => this.#compare(a, b)) : rows;
    const shown = sorted.filter((row, place) => place < limit || (focused && before.get(keyOf(row)) === focused));
    this.#lines = new Map(shown.map((row) => [keyOf(row), this.#fill(before.get(keyOf(row)) ?? element("tr"), row)]));
    const wanted = new Set(this.#lines.values());
    if (focused && !wanted.has(focused)) this.#holder.focus({ preventScroll: true });
    for (const line of before.values()) if (!wanted.has(line)) line.remove();
    // Moving a line would take the focus from it, so the others move around that one.
    let next = this.#body.firstChild;
    for (const line of wanted) {
      if (line === next || line === focused) next = line.nextSibling;
      else this.#body.insertBefore(line, next);
    }
  }

  /** All that a row shows in words. */
  words(row) {
    return this.#columns.filter(({ isNumber }) => !isNumber).map(({ value, format = text, note }) => format(value(row), row) + (note?.(row) ?? "")).join(" ");
  }

  #fill(line, row) {
    this.#columns.forEach(({ value, format = text, tone, isNumber, note, open }, place) => {
      const cell = line.cells[place] ?? line.insertCell();
      if (open && !cell.firstChild) cell.append(element("button", { dir: "auto" }));
      if (open) cell.firstChild.onclick = () => open(row);
      const className = `${isNumber ? "number" : ""} ${tone?.(row) ?? ""}`;
      if (note && !cell.firstChild) cell.append(element("span"), element("small", { className: "note" }));
      setText(open || note ? cell.firstChild : cell, format(value(row), row));
      if (note) setText(cell.lastChild, note(row));
      if (!isNumber) cell.title = cell.textContent;
      if (cell.className !== className) cell.className = className;
    });
    return line;
  }

  /** The unknown comes last either way. */
  #compare(first, second) {
    const { column, sign } = this.#order;
    if (this.#isLast(first) !== this.#isLast(second)) return this.#isLast(first) ? 1 : -1;
    const [a, b] = [first, second].map(column.rank ?? column.value);
    if (a == null || b == null) return (a == null) - (b == null);
    return sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
  }
}
