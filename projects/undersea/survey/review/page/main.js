// Dispatches keys and buttons to commands.
//
// A command has a `key`, and a `label` for the list of keys. With a `group`, it also has a button.
// Its `prepare` runs at once, so it sees what the user saw, and a dialog that it opens receives the
// next keystrokes. Its `action` runs after those of earlier commands, with the result of `prepare`.

import { $, createElement, setStatus, updateChildren } from "./common.js";
import { FrameView } from "./frame_view.js";
import { GridView } from "./grid_view.js";
import { PointView } from "./point_view.js";
import { Review } from "./review.js";

const KEY_LABELS = { ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓", " ": "Space", Escape: "Esc" };

const review = new Review(renderCommands);
review.views = [new FrameView(review), new GridView(review), new PointView(review)];

const HISTORY_COMMANDS = [
  { key: "z", label: "Undo", group: "history", action: () => review.undoChange(), isDisabled: () => !review.history.nextUndo },
  { key: "Shift+z", label: "Redo", group: "history", action: () => review.redoChange(), isDisabled: () => !review.history.nextRedo, hidesKey: true },
  { key: "Control+z", action: () => review.undoChange() },
  { key: "Control+Shift+z", action: () => review.redoChange() },
];
const TAB_COMMANDS = [
  ...review.views.map((view) => ({ label: view.label, group: "views", prepare: () => review.showView(view), isActive: () => review.view === view, isHidden: () => !review.availableViews.includes(view) })),
  { key: "?", label: "Keys", group: "help", prepare: showShortcuts },
];
const GLOBAL_COMMANDS = [
  ...HISTORY_COMMANDS,
  ...TAB_COMMANDS,
  { key: "g", label: "Switch between frames and tracks", prepare: () => showIfAvailable(review.view.id === "frames" ? "tracks" : "frames") },
  { key: "Shift+g", label: "Label points", prepare: () => showIfAvailable("points") },
  { key: "u", label: "Update the tables now", action: () => review.exportTables() },
];

function showIfAvailable(id) {
  if (review.availableViews.includes(review.getView(id))) review.showView(review.getView(id));
}

function executeCommand(command) {
  if (!command.keepsPlaying) review.view.pause?.();
  const prepared = command.prepare?.();
  renderCommands();
  if (!command.action) return;
  review.enqueueTask(async () => {
    setStatus("");
    await command.action(await prepared);
  });
}

const formatKey = (key) => key.split(/(?<=.)\+/).map((part) => KEY_LABELS[part] ?? (part.length === 1 ? part.toUpperCase() : part)).join("+");

function createButton(command) {
  const attributes = { class: command.isPrimary ? "primary" : "", tabindex: -1, "aria-pressed": command.isActive?.() ?? false };
  if (command.isDisabled?.()) attributes.disabled = "";
  const onclick = (event) => {
    event.currentTarget.blur();
    if (event.detail <= 1 || command.isRepeatable) executeCommand(command); // a double-click acts once
  };
  const hint = command.key && !command.hidesKey && createElement("kbd", {}, formatKey(command.key));
  return createElement("button", { ...attributes, onclick }, command.label, hint);
}

function renderCommands() {
  for (const [id, commands] of [["history-commands", HISTORY_COMMANDS], ["tabs", TAB_COMMANDS], ["view-commands", review.view.commands]]) {
    const groups = Map.groupBy(commands.filter(({ group, isHidden }) => group && !isHidden?.()), ({ group }) => group);
    updateChildren($(id), [...groups.values()].map((group) => createElement("div", {}, ...group.map(createButton))));
  }
}

function showShortcuts() {
  const commands = [...review.view.commands, ...GLOBAL_COMMANDS].filter(({ key, label }) => key && label);
  $("shortcuts").replaceChildren(...commands.flatMap(({ key, label }) => [createElement("dt", {}, formatKey(key)), createElement("dd", {}, label)]));
  $("help").showModal();
}

function getShortcut(event) {
  const isSymbol = /^[^a-z ]$/i.test(event.key); // some keyboard layouts need Shift or AltGr for these
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const control = (event.ctrlKey || event.metaKey) && !event.altKey ? "Control+" : "";
  return `${control}${event.altKey && !isSymbol ? "Alt+" : ""}${event.shiftKey && !isSymbol ? "Shift+" : ""}${key}`;
}

document.onkeydown = (event) => {
  if (document.querySelector("dialog[open]") || event.target.matches("select")) return;
  if (event.target === $("reviewer")) return void (["Enter", "Escape"].includes(event.key) && event.target.blur());
  const shortcut = getShortcut(event), command = [...review.view.commands, ...GLOBAL_COMMANDS].find(({ key }) => key === shortcut);
  if (!command) return;
  event.preventDefault();
  if (!event.repeat || (command.isRepeatable && !review.isBusy)) executeCommand(command);
};
document.onchange = ({ target }) => target.closest(".settings") && target.blur(); // so that it takes no keys
window.onfocus = () => review.overview && !review.isBusy && review.enqueueTask(() => review.reload());
review.enqueueTask(() => review.initialize());
