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
  #shown = [];
  #isLast;

  /** A column has a title and `value(row)`, and may have `format(value, row)`, `tone(row)`, `isNumber`, `rank(row)` to sort by, and `open(row)`. */
  constructor(table, columns, isLast = () => false) {
    [this.#columns, this.#isLast] = [columns, isLast];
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

  show(rows, limit = Infinity) {
    [this.#rows, this.#limit] = [rows, limit];
    const shown = (this.#order ? [...rows].sort((a, b) => this.#compare(a, b)) : rows).slice(0, limit);
    this.#shown = shown;
    const lines = [...this.#body.rows];
    for (const line of lines.slice(shown.length)) line.remove();
    shown.forEach((row, place) => this.#fill(lines[place] ?? this.#body.insertRow(), row));
  }

  /** All that a row shows in words. */
  words(row) {
    return this.#columns.filter(({ isNumber }) => !isNumber).map(({ value, format = text }) => format(value(row), row)).join(" ");
  }

  #fill(line, row) {
    this.#columns.forEach(({ value, format = text, tone, isNumber, open }, place) => {
      const cell = line.cells[place] ?? line.insertCell();
      if (open && !cell.firstChild) cell.append(element("button", { dir: "auto", onclick: () => open(this.#shown[line.sectionRowIndex]) }));
      const className = `${isNumber ? "number" : ""} ${tone?.(row) ?? ""}`;
      setText(open ? cell.firstChild : cell, format(value(row), row));
      if (!isNumber) cell.title = cell.textContent;
      if (cell.className !== className) cell.className = className;
    });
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
