// A strip of the boxes that the tracker proposes for a new animal. Only the marked ones are saved.

import { $, createElement } from "./common.js";

export class ProposalStrip {
  target = null; // the key of the animal, while the strip is open
  #marked = new Set();

  /** Returns the marked boxes, and closes the strip if there is any. */
  takeMarked() {
    const request = { target: this.target, boxes: [...this.#marked].map(({ frame, box }) => [frame, box]) };
    if (request.boxes.length) this.close();
    return request;
  }

  open(target, proposals) {
    Object.assign(this, { target, proposals });
    this.#marked.clear();
    this.#render();
  }

  close() {
    this.target = null;
    $("proposals").hidden = true;
  }

  markAll() {
    this.#marked = new Set(this.proposals);
    this.#render();
  }

  #render() {
    const createTile = (proposal) => {
      const onclick = () => {
        if (!this.#marked.delete(proposal)) this.#marked.add(proposal);
        this.#render();
      };
      const attributes = { class: "tile", tabindex: -1, "aria-pressed": this.#marked.has(proposal), onclick };
      return createElement("button", attributes, createElement("img", { src: proposal.thumbnail, alt: "" }), proposal.time);
    };
    $("proposals").replaceChildren(...this.proposals.map(createTile));
    $("proposals").hidden = false;
  }
}
