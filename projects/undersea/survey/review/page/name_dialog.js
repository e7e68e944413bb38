// A dialog that asks for a class name. It saves what is typed: a completion must be chosen.

import { $, createElement } from "./common.js";

const MAX_COMPLETIONS = 12;

/** Resolves to the name, or to null if the dialog is cancelled. */
export function promptForName(prompt, knownNames) {
  const dialog = $("name-dialog"), input = $("name");
  let completions = [], selectedIndex = -1;
  return new Promise((resolve) => {
    const finish = (name) => {
      dialog.close();
      input.blur();
      resolve(name || null);
    };
    const renderCompletions = () => {
      const createItem = (name, index) => createElement("li", { "aria-selected": index === selectedIndex, onclick: () => finish(name) }, name);
      $("completions").replaceChildren(...completions.map(createItem));
    };
    input.oninput = () => {
      [completions, selectedIndex] = [findCompletions(input.value, knownNames), -1];
      renderCompletions();
    };
    input.onkeydown = (event) => {
      const step = { ArrowDown: 1, Tab: 1, ArrowUp: -1 }[event.key];
      if (event.isComposing || !(step || ["Enter", "Escape"].includes(event.key))) return;
      event.preventDefault();
      event.stopPropagation();
      if (event.repeat && !step) return; // the key that opened the dialog is still down
      if (!step) return finish(event.key === "Enter" && input.value.trim());
      if (!completions.length) return;
      selectedIndex = (step < 0 && selectedIndex <= 0 ? completions.length - 1 : selectedIndex + step) % completions.length;
      input.value = completions[selectedIndex];
      renderCompletions();
    };
    dialog.oncancel = () => resolve(null);
    $("name-prompt").textContent = prompt;
    input.value = "";
    input.oninput();
    dialog.showModal();
  });
}

/** Returns the names in which each word of `text` starts a word, so that "cor j" finds "Coris julis". */
function findCompletions(text, names) {
  const splitWords = (name) => name.toLowerCase().split(/[\s_]+/).filter(Boolean), prefixes = splitWords(text);
  const isMatch = (name) => prefixes.every((prefix) => splitWords(name).some((word) => word.startsWith(prefix)));
  const completions = [];
  for (const name of names) { // a species list may have 150,000 names, so the cheaper test comes first
    if (name.toLowerCase().includes(prefixes[0] ?? "") && isMatch(name) && completions.push(name) === MAX_COMPLETIONS) break;
  }
  return completions;
}
