// The piece map: a row for each peer, filled where it has that part of the newest version.

import { setText } from "./dom.js";
import { progress } from "./format.js";

const MOST_HEIGHT = 400, ROW = 20, LEAST_NAMED_ROW = 13, NAMES = 110, SHARES = 40;

function shortened(pen, name, width) {
  const letters = [...name];
  while (letters.pop() && pen.measureText(name).width > width) name = `${letters.join("")}…`;
  return name;
}

export function drawPieces(canvas, caption, present) {
  const peers = [...present].sort((a, b) => b.progress - a.progress);
  const row = Math.min(ROW, MOST_HEIGHT / peers.length), isNamed = row >= LEAST_NAMED_ROW;
  const width = canvas.clientWidth, height = Math.ceil(row * peers.length);
  const left = isNamed ? NAMES : 0, across = width - (isNamed ? NAMES + SHARES : 0);
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  canvas.style.height = `${height}px`;

  const pen = canvas.getContext("2d"), style = getComputedStyle(canvas);
  const [whole, partial, lacking, ink] = ["good", "first", "line", "ink"].map((name) => style.getPropertyValue(`--${name}`));
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `12px ${style.fontFamily}`;
  pen.textBaseline = "middle";
  peers.forEach((peer, place) => {
    const top = place * row, step = across / peer.pieces.length;
    if (isNamed) {
      pen.fillStyle = ink;
      pen.fillText(shortened(pen, peer.name, NAMES - 6), 0, top + row / 2);
      pen.fillText(progress(peer.progress), width - SHARES + 6, top + row / 2);
    }
    for (const { 0: run, index } of peer.pieces.matchAll(isNamed ? /./g : /0+|1+/g)) {
      pen.fillStyle = run[0] === "0" ? lacking : peer.progress === 1 ? whole : partial;
      if (isNamed) pen.fillRect(left + index * step, top + 2, step - 1, row - 4);
      else pen.fillRect(index * step, top, run.length * step, row + 0.5);
    }
    // A part counts only once it is whole, so a line also shows the share.
    pen.fillStyle = partial;
    if (peer.progress < 1) pen.fillRect(left, top + (isNamed ? row - 5 : 0), across * peer.progress, isNamed ? 3 : row / 2);
  });

  const summary = `${peers.filter((peer) => peer.progress === 1).length} of ${peers.length} have all of it.`;
  canvas.setAttribute("aria-label", summary);
  if (!canvas.matches(":hover")) setText(caption, summary);
  canvas.onpointerleave = () => setText(caption, summary);
  canvas.onpointermove = ({ offsetY }) => {
    const peer = peers[Math.floor(offsetY / row)];
    setText(caption, peer ? `${peer.name} has ${progress(peer.progress)}.` : summary);
  };
}
