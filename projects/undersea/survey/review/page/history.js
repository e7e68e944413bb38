// The list of recent changes, and this tab's undo and redo stacks, which survive a reload.

import { $, createElement } from "./common.js";

export class ChangeHistory {
  #stacks = { undo: [], redo: [] }; // of change ids

  constructor(review) {
    this.review = review;
  }

  /** The id of this tab's latest change, or else of the reviewer's. The list highlights it. */
  get nextUndo() {
    const isOwn = ({ author, is_active }) => is_active && author === $("reviewer").value;
    return this.#stacks.undo.findLast((id) => this.#findChange(id)?.is_active !== false) ?? this.review.overview?.history.find(isOwn)?.id;
  }

  get nextRedo() {
    return this.#stacks.redo.findLast((id) => this.#findChange(id)?.is_active !== true);
  }

  restore() {
    this.#stacks = JSON.parse(sessionStorage.getItem(this.review.overview.token)) ?? this.#stacks;
    this.render();
  }

  recordChange(id) {
    this.#stacks.redo = [];
    this.#moveChange(id, "undo");
  }

  recordUndo(id) {
    this.#moveChange(id, "redo");
  }

  recordRedo(id) {
    this.#moveChange(id, "undo");
  }

  render() {
    $("history").replaceChildren(...this.review.overview.history.map((change) => this.#createItem(change)));
  }

  #findChange(id) {
    return this.review.overview.history.find((change) => change.id === id);
  }

  #moveChange(id, stackName) {
    for (const name of ["undo", "redo"]) this.#stacks[name] = this.#stacks[name].filter((other) => other !== id);
    this.#stacks[stackName].push(id);
    sessionStorage.setItem(this.review.overview.token, JSON.stringify(this.#stacks));
  }

  /** A click shows the change's frame. A click on its arrow undoes or redoes that change alone. */
  #createItem({ id, time, author, summary, is_active: isActive, frame }) {
    const { review } = this, frames = review.getView("frames");
    const onclick = (event) => {
      if (event.detail > 1) return;
      frames.pause();
      if (event.target.matches("b")) review.enqueueTask(() => (isActive ? review.undoChange(id) : review.redoChange(id)));
      else if (frame) review.showView(frames, () => frames.showChange(frame));
    };
    const attributes = { class: isActive ? "" : "undone", title: new Date(time).toLocaleString(), tabindex: -1, "aria-current": id === this.nextUndo, onclick };
    const arrow = createElement("b", { title: isActive ? "Undo" : "Redo" }, isActive ? "↶" : "↷");
    return createElement("li", {}, createElement("button", attributes, createElement("span", {}, summary), createElement("small", {}, author), arrow));
  }
}
