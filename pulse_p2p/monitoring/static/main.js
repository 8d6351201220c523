// Fetches the swarm's state, and says what goes where.

import { chart } from "./chart.js";
import { element, setText } from "./dom.js";
import { clock, count, percent, progress, rate, seconds, size, text } from "./format.js";
import { drawPieces } from "./pieces.js";
import { Table } from "./table.js";

const POLL_MS = 2000, TIMEOUT_MS = 10000, FIRST_ROWS = 100;
const TONES = { serving: "good", synced: "good", gone: "faint", stale: "bad", halted: "bad" };

const $ = (id) => document.getElementById(id);
const column = (title, key, more) => ({ title, value: (row) => row[key], ...more });
const number = (title, key, format) => column(title, key, { format, isNumber: true });
const isFetching = (peer) => ["joining", "resyncing", "patching"].includes(peer.state);

const peers = new Table($("peers"), [
  column("Name*", "name"),
  column("State*", "state", {
    format: (state, peer) => (isFetching(peer) ? `${state} ${progress(peer.progress)}` : state),
    tone: (peer) => (Object.hasOwn(TONES, peer.state) ? TONES[peer.state] : "busy"),
  }),
  number("Version*", "version", (version) => text(version || null)),
  number("Lag*", "lag", text),
  column("Role*", "role"),
  column("Dialable", "reachable", { format: (answer) => text(answer == null ? null : answer ? "yes" : "no") }),
  column("Reach*", "reach"),
  column("Engine*", "engine"),
  column("Device*", "device"),
  number("Up*", "up", rate),
  number("Down*", "down", rate),
  number("Tokens/s*", "tokens_per_second", (value, peer) => count(peer.engine ? value : null)),
  column("Id", "id", { format: (id) => `…${id.slice(-6)}`, tone: () => "faint" }),
]);

const versions = new Table($("versions"), [
  number("Version", "version", text),
  number("Step", "step", text),
  number("Changed", "changed", percent),
  number("Patch", "patch_bytes", (bytes) => size(bytes || null)),
  { title: "Of full", value: (v) => v.patch_bytes / v.full_bytes || null, format: percent, isNumber: true },
  number("Half*", "half_seconds", seconds),
  number("All*", "all_seconds", seconds),
  number("Trainer sent", "trainer_upload_bytes", size),
]);

let state = null, limit = FIRST_ROWS;

function showTotals(present) {
  const sum = (key) => present.reduce((total, peer) => total + peer[key], 0);
  const totals = {
    [state.step == null ? "Version" : `Version, at step ${state.step}`]: text(state.version || null),
    Model: size(state.full_bytes),
    Peers: count(present.length),
    "Up to date*": count(present.filter((peer) => peer.lag === 0).length),
    "Upload*": rate(sum("up")),
    "Tokens a second*": count(sum("tokens_per_second")),
  };
  const card = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  $("totals").replaceChildren(...Object.entries(totals).map(card));
}

function showPeers() {
  const wanted = $("filter").value.trim().toLowerCase();
  const words = ({ name, role, state, engine, device, id }) => [name, role, state, engine, device, id].join(" ");
  const found = state.peers.filter((peer) => words(peer).toLowerCase().includes(wanted));
  peers.show(found, limit);
  setText($("shown"), `${count(Math.min(found.length, limit))} of ${count(state.peers.length)} shown.`);
  $("more").hidden = found.length <= limit;
}

function showCharts() {
  const byVersion = { x: "version", formatX: text }, patched = state.versions.filter((v) => v.patch_bytes);
  const lags = { median: "median", most: "most" }, spreads = { half: "half_seconds", all: "all_seconds" };
  chart($("lag"), state.lag, { x: "time", formatX: clock, lines: lags, formatY: count, least: 2 });
  chart($("patches"), patched, { ...byVersion, lines: { patch: "patch_bytes" }, formatY: size, least: 2 });
  chart($("spread"), state.versions, { ...byVersion, lines: spreads, formatY: seconds, least: 0.1 });
}

function show() {
  if (!state) return;
  const present = state.peers.filter((peer) => peer.state !== "gone");
  document.title = state.name ? `${state.name}: version ${state.version}` : "pulse-p2p";
  setText($("name"), state.name ?? "pulse-p2p");
  setText($("digest"), state.digest ? `digest ${state.digest.slice(0, 12)}` : present.length ? "Nothing is published yet." : "");
  setText($("pieces-of"), state.version ? `of version ${state.version}*` : "");
  if ($("warnings").textContent !== state.warnings.join("")) {
    $("warnings").replaceChildren(...state.warnings.map((warning) => element("p", { className: "warning" }, warning)));
  }
  showTotals(present);
  showPeers();
  showCharts();
  drawPieces($("pieces"), $("pointed"), present.filter((peer) => peer.role !== "seed")); // it holds no weights
  versions.show([...state.versions].reverse());
}

async function poll() {
  await refresh().finally(() => setTimeout(poll, POLL_MS));
}

async function refresh() {
  if (document.hidden && state) return;
  const fresh = await fetch("api/state", { signal: AbortSignal.timeout(TIMEOUT_MS) })
    .then((reply) => (reply.ok ? reply.json() : null))
    .catch(() => null);
  state = fresh ?? state;
  setText($("offline"), `The monitor does not answer.${state ? ` This is how it was at ${clock(state.time)}.` : ""}`);
  $("offline").hidden = Boolean(fresh);
  document.querySelector("main").classList.toggle("old", !fresh);
  show();
}

$("filter").oninput = () => state && showPeers();
$("more").onclick = () => {
  limit = Infinity;
  showPeers();
};
addEventListener("resize", show);
matchMedia("(prefers-color-scheme: dark)").onchange = show;
poll();
