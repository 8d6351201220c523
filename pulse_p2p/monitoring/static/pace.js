// Where the latest rollouts have spent their time, and what the trainer makes of that.

import { element, setText } from "./dom.js";
import { count, seconds } from "./format.js";

const STAGES = {
  version: "Waiting for the version",
  place: "Waiting for a place",
  generating: "Generating",
  return: "The way back",
  audit: "The audit",
};

export function showPace(section, lately) {
  section.hidden = !lately;
  if (!lately) return;
  const [advice, queue] = section.querySelectorAll("p"), table = section.querySelector("table");
  setText(advice, lately.advice);
  setText(queue, `Rollouts now: ${count(lately.waiting)} in the queue, and ${count(lately.running)} with volunteers. The queue held ${lately.queue.toFixed(1)} on average.`);
  table.hidden = !lately.seconds;
  const max = Object.values(lately.seconds ?? {}).reduce((sum, value) => sum + value, 0) || 1;
  Object.entries(STAGES).forEach(([stage, words], place) => {
    const row = table.rows[place] ?? table.appendChild(line(words)), value = lately.seconds?.[stage] ?? 0;
    setText(row.cells[1], seconds(value));
    Object.assign(row.querySelector("progress"), { max, value });
  });
}

const line = (words) =>
  element("tr", {}, element("td", {}, words), element("td", { className: "number" }), element("td", {}, element("progress", { ariaLabel: words })));
