// A dialog with a peer's whole name and id, which a table's cells have to cut short.

import { element, setText } from "./dom.js";
import { moment } from "./format.js";

const dialog = document.querySelector("dialog");

function field([label, value]) {
  const shown = element("dd", { dir: "auto" }, value), button = element("button", { type: "button" }, "Copy");
  button.setAttribute("aria-label", `Copy the ${label.toLowerCase()}`);
  button.onclick = () => {
    getSelection().selectAllChildren(shown); // navigator.clipboard is missing on a page without TLS
    setText(button, document.execCommand("copy") ? "Copied" : "Selected");
  };
  return element("div", {}, element("dt", {}, label), shown, button);
}

export function showDetails({ name, id, addresses = [], banned, state, last_seen }) {
  const fields = [["Name", name], ["Id", id], ...addresses.map((address) => ["Address", address]), ["Reason for the ban", banned]];
  if (state === "gone") fields.push(["Last seen", moment(last_seen)]);
  dialog.querySelector("dl").replaceChildren(...fields.filter(([, value]) => value).map(field));
  dialog.showModal();
}
