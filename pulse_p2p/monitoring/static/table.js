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

  /** A column has a title and `value(row)`, and may have `format(value, row)`, `tone(row)` and `isNumber`. */
  constructor(table, columns) {
    this.#columns = columns;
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
    table.append(element("thead", {}, element("tr", {}, ...headings)), this.#body);
  }

  show(rows, limit = Infinity) {
    [this.#rows, this.#limit] = [rows, limit];
    const shown = (this.#order ? [...rows].sort((a, b) => this.#compare(a, b)) : rows).slice(0, limit);
    const lines = [...this.#body.rows];
    for (const line of lines.slice(shown.length)) line.remove();
    shown.forEach((row, place) => this.#fill(lines[place] ?? this.#body.insertRow(), row));
  }

  #fill(line, row) {
    this.#columns.forEach(({ value, format = text, tone, isNumber }, place) => {
      const cell = line.cells[place] ?? line.insertCell();
      const className = `${isNumber ? "number" : ""} ${tone?.(row) ?? ""}`;
      setText(cell, format(value(row), row));
      if (!isNumber) cell.title = cell.textContent;
      if (cell.className !== className) cell.className = className;
    });
  }

  /** The unknown comes last either way. */
  #compare(first, second) {
    const { column, sign } = this.#order;
    const [a, b] = [column.value(first), column.value(second)];
    if (a == null || b == null) return (a == null) - (b == null);
    return sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
  }
}
