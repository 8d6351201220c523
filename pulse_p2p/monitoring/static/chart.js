// A small line chart, drawn at its real size so that its labels stay legible.

import { element } from "./dom.js";

const HEIGHT = 140, LEFT = 52, RIGHT = 8, TOP = 24, BOTTOM = 20;
const MOST_DOTS = 40;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** The least round number that is no smaller, and whose half is round too. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** `lines` maps each line's name to the key of its value in `rows`. The axis goes up to `least` or more. */
export function chart(holder, rows, { x, formatX, lines, formatY, least }) {
  const series = Object.values(lines).map((key) => rows.filter((row) => row[key] != null).map((row) => [row[x], row[key]]));
  const all = series.flat();
  if (!all.length) return holder.replaceChildren(element("p", { className: "faint" }, "Nothing yet."));

  const width = holder.clientWidth, xs = rows.map((row) => row[x]);
  const [first, last] = [Math.min(...xs), Math.max(...xs)];
  const top = ceiling(Math.max(least, ...all.map(([, value]) => value)));
  const across = (at) => LEFT + (width - LEFT - RIGHT) * (last > first ? (at - first) / (last - first) : 1);
  const down = (value) => HEIGHT - BOTTOM - ((HEIGHT - TOP - BOTTOM) * value) / top;
  const label = (at, y, anchor, text, more) => shape("text", { x: at, y, "text-anchor": anchor, ...more }, text);

  const svg = shape("svg", { height: HEIGHT, role: "img" });
  for (const value of [0, top / 2, top]) {
    svg.append(shape("line", { x1: LEFT, x2: width, y1: down(value), y2: down(value) }));
    svg.append(label(LEFT - 6, down(value) + 4, "end", formatY(value)));
  }
  if (last > first) svg.append(label(LEFT, HEIGHT - 4, "start", formatX(first)));
  svg.append(label(width, HEIGHT - 4, "end", formatX(last)));

  const legends = Object.entries(lines).map(([name, key]) => `${name} ${formatY(rows.at(-1)[key])}`);
  svg.setAttribute("aria-label", legends.join(", "));
  series.forEach((points, place) => {
    const tone = { class: place ? "second" : "first" };
    const key = Object.values(lines)[place], isKnown = (row) => row?.[key] != null; // the line breaks where it is not
    const steps = rows.map((row, n) => (isKnown(row) ? `${isKnown(rows[n - 1]) ? "L" : "M"}${across(row[x])},${down(row[key])}h0` : ""));
    svg.append(shape("path", { ...tone, d: steps.join(""), "stroke-dasharray": place ? "4 3" : "none" }));
    svg.append(label(place ? width : LEFT, 11, place ? "end" : "start", legends[place], tone));
    for (const [at, value] of points.length > MOST_DOTS ? [] : points) {
      const tip = shape("title", {}, `${formatX(at)}: ${formatY(value)}`);
      svg.append(shape("circle", { ...tone, cx: across(at), cy: down(value), r: 2.5 }, tip));
    }
  });
  holder.replaceChildren(svg);
}
