// Numbers as people read them. What is unknown is a dash.

const known = (format) => (value) => (value == null ? "–" : format(value));
const rounded = (value) => Number(value.toPrecision(3)).toLocaleString("en");

export const text = known(String);
export const count = known((value) => (value < 100 ? rounded(value) : Math.round(value).toLocaleString("en")));
export const percent = known((share) => `${rounded(100 * share)}%`);
export const seconds = known((value) => `${Number(value.toFixed(value < 1 ? 2 : value < 100 ? 1 : 0))} s`);
export const clock = (time) => new Date(1000 * time).toLocaleTimeString();
export const moment = known((time) => (Date.now() / 1000 - time < 43200 ? clock(time) : new Date(1000 * time).toLocaleString()));
export const rate = known((value) => `${size(value)}/s`);

export const size = known((bytes) => {
  const units = ["B", "kB", "MB", "GB", "TB"];
  while (bytes >= 999.5 && units.length > 1) {
    bytes /= 1000;
    units.shift();
  }
  return `${rounded(bytes)} ${units[0]}`;
});

/** Without case, accents and joiners, which a reader does not type. */
export const folded = (words) => words.normalize("NFKD").replace(/[\p{M}\p{Cf}]/gu, "").toLowerCase();

/** Rounds down, so that 100% means done. */
export const progress = (share) => `${Math.floor(100 * share)}%`;
