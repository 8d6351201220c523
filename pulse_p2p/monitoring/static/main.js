// Fetches the swarm's state, and says what goes where.

import { chart } from "./chart.js";
import { element, setText } from "./dom.js";
import { showDetails } from "./details.js";
import { clock, count, folded, moment, percent, progress, rate, seconds, size, text } from "./format.js";
import { showPace } from "./pace.js";
import { drawPieces } from "./pieces.js";
import { Table } from "./table.js";

const POLL_MS = 2000, TIMEOUT_MS = 10000, FIRST_ROWS = 100, WHOLE_ID = 8, FRESH_SECONDS = 20;
const TONES = { serving: "good", synced: "good", gone: "faint", stale: "bad", halted: "bad", banned: "bad" };

const $ = (id) => document.getElementById(id);
const column = (title, key, more) => ({ title, value: (row) => row[key], ...more });
const number = (title, key, format) => column(title, key, { format, isNumber: true });
const isFetching = (peer) => ["joining", "resyncing", "patching"].includes(peer.state);

const isGone = (peer) => peer.state === "gone";
const isConnecting = () => state.connecting;
const idColumn = column("Id", "id", { format: (id) => `…${id.slice(-6)}`, tone: () => "faint", open: showDetails });

function stateWords(state, peer) {
  if (isGone(peer)) return isConnecting() ? "unknown" : "gone";
  if (state === "behind" && peer.target) return `behind, ${progress(peer.target_progress)} of v${peer.target}`;
  return isFetching(peer) ? `${state} ${progress(peer.progress)}` : state;
}

function stateTone({ state, lag }) {
  const tone = Object.hasOwn(TONES, state) ? TONES[state] : "busy";
  return tone === "good" && lag ? "busy" : tone;
}

const standing = {
  title: "Standing",
  value: ({ banned, waits }) => (banned ? "banned" : (waits ?? "good")),
  note: ({ banned }) => (banned ? `: ${banned}` : ""),
  tone: ({ banned, waits }) => (banned ? "bad" : waits ? "busy" : ""),
};

const peers = new Table($("peers"), [
  column("Name*", "name", { open: showDetails }),
  column("State*", "state", { format: stateWords, tone: stateTone, note: (peer) => (isGone(peer) ? `, last seen ${moment(peer.last_seen)}` : "") }),
  number("Version*", "version", (version) => text(version || null)),
  { ...number("Lag*", "lag", text), rank: (peer) => peer.lag ?? Number.MAX_SAFE_INTEGER }, // a joiner lacks all
  column("Role*", "role"),
  column("Dialable", "reachable", { format: (answer) => text(answer == null ? null : answer ? "yes" : "no") }),
  column("Reach*", "reach"),
  column("Engine*", "engine"),
  column("Device*", "device", { tone: () => "wraps" }),
  number("Up*", "up", rate),
  number("Down*", "down", rate),
  number("Tokens/s*", "tokens_per_second", (value, peer) => count(peer.engine ? value : null)),
  idColumn,
], isGone);

const volunteers = new Table($("volunteers"), [
  column("Name*", "name", { open: showDetails }),
  standing,
  number("Tokens", "tokens", count),
  number("Rollouts", "rollouts", count),
  number("Share lately", "share", percent),
  number("Last contact", "last_contact", moment),
  idColumn,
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
  const sum = (key, some = present) => some.reduce((total, peer) => total + peer[key], 0);
  const others = present.filter((peer) => peer.role !== "trainer"), known = (value) => (state.connecting ? null : value);
  const totals = {
    [state.step == null ? "Version" : `Version, at step ${state.step}`]: text(state.version || null),
    Model: size(state.full_bytes),
    Peers: count(known(others.length)),
    "Up to date*": count(known(others.filter((peer) => peer.lag === 0).length)),
    "Upload*": rate(known(sum("up"))),
    "Tokens a second*": count(known(sum("tokens_per_second", others))),
  };
  const card = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  $("totals").replaceChildren(...Object.entries(totals).map(card));
}

function showPeers() {
  const wanted = folded($("filter").value.trim());
  // All ids begin alike, so the hidden part counts only for what is pasted.
  const matching = (table, rows) => (wanted ? rows.filter((row) => folded(`${table.words(row)} ${wanted.length > WHOLE_ID ? row.id : ""}`).includes(wanted)) : rows);
  const found = matching(peers, state.peers), counted = matching(volunteers, state.volunteers);
  peers.show(found, limit);
  volunteers.show(counted, limit);
  const bans = state.volunteers.filter(({ banned }) => banned).length;
  setText($("counted"), `${count(Math.min(counted.length, limit))} of ${count(state.volunteer_count)} shown, ${count(bans)} banned`);
  const isOld = state.volunteers_time != null && (state.stale || state.time - state.volunteers_time > FRESH_SECONDS);
  setText($("as-of"), isOld ? `As of ${moment(state.volunteers_time)}, when the trainer last signed them.` : "");
  $("volunteers").classList.toggle("old", isOld && state.stale);
  setText($("shown"), `${count(Math.min(found.length, limit))} of ${count(state.peers.length)} shown.`);
  $("more").hidden = Math.max(found.length, counted.length) <= limit;
}

function showCharts() {
  const byVersion = { x: "version", formatX: text }, patched = state.versions.filter((v) => v.patch_bytes);
  const lags = { median: "median", most: "most" }, spreads = { half: "half_seconds", all: "all_seconds" };
  chart($("lag"), state.lag, { x: "time", formatX: clock, lines: lags, formatY: count, least: 2 });
  const overTime = { x: "time", formatX: clock, formatY: count };
  chart($("rollouts"), state.rollouts, { ...overTime, lines: { rollouts: "rollouts_per_second" }, least: 0.2 });
  chart($("tokens"), state.rollouts, { ...overTime, lines: { tokens: "tokens_per_second" }, least: 2 });
  chart($("staleness"), state.rollouts, { ...overTime, lines: { mean: "staleness" }, least: 2 });
  chart($("patches"), patched, { ...byVersion, lines: { patch: "patch_bytes" }, formatY: size, least: 2 });
  chart($("spread"), state.versions, { ...byVersion, lines: spreads, formatY: seconds, least: 0.1 });
}

function show() {
  if (!state) return;
  const present = state.peers.filter((peer) => !isGone(peer));
  document.title = state.name ? `${state.name}: version ${state.version}` : "pulse-p2p";
  setText($("name"), state.name ?? "pulse-p2p");
  setText($("digest"), state.digest ? `digest ${state.digest.slice(0, 12)}` : present.length ? "Nothing is published yet." : "");
  setText($("pieces-of"), state.version ? `of version ${state.version}*` : "");
  setText($("about"), [state.model && `It has ${state.model}.`, state.about && `The trainer says: ${state.about}`].filter(Boolean).join(" "));
  $("run").hidden = !state.volunteer_count && !state.rollouts.length;
  const connecting = `Connecting to the swarm.${state.peers.length ? " This is what the monitor last knew." : ""}`;
  const notices = [state.connecting && connecting, state.finished && "The run is over.", ...state.warnings].filter(Boolean);
  if ($("warnings").textContent !== notices.join("")) {
    $("warnings").replaceChildren(...notices.map((warning) => element("p", { className: "warning" }, warning)));
  }
  showTotals(present);
  showPeers();
  showCharts();
  showPace($("pace"), state.lately);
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
new ResizeObserver(() => document.documentElement.style.setProperty("--notices", `${$("notices").offsetHeight}px`)).observe($("notices"));
addEventListener("resize", show);
matchMedia("(prefers-color-scheme: dark)").onchange = show;
poll();
