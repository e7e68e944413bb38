// What all views share: the overview of the survey, the queue of tasks, and the saving of changes.
//
// A view has the `id` of its section, a `label`, `commands` (see main.js), `reload()`, and
// `showChange(frameKey)`. It may have `pause()`, and `isAvailable` if it does not show animals.

import { $, getJson, postJson, setStatus } from "./common.js";
import { ChangeHistory } from "./history.js";
import { promptForName } from "./name_dialog.js";

export class Review {
  #taskQueue = Promise.resolve();
  #pendingCount = 0;
  #viewIndex = 0;
  #recentNames = [];
  #speciesNames = [];

  /** `renderCommands` is called whenever the available commands may have changed. */
  constructor(renderCommands) {
    Object.assign(this, { renderCommands, views: [], overview: null, history: new ChangeHistory(this) });
    $("reviewer").onchange = () => this.enqueueTask(async () => {
      $("reviewer").value = (await this.#post("reviewer")).reviewer;
      this.history.render();
    });
  }

  get view() {
    return this.views[this.#viewIndex];
  }

  get availableViews() {
    return this.views.filter((view) => view.isAvailable ?? this.overview?.classes.length !== 0);
  }

  get isBusy() {
    return this.#pendingCount > 0;
  }

  getView(id) {
    return this.views.find((view) => view.id === id);
  }

  getColour(name) {
    return this.overview.classes.find((item) => item.name === name)?.colour ?? "#fff";
  }

  /** Runs `task` after the earlier ones, so that each acts on the state that they produced. */
  enqueueTask(task) {
    document.body.ariaBusy = ++this.#pendingCount > 0;
    this.#taskQueue = this.#taskQueue
      .then(task)
      .catch(async (error) => {
        await this.reload().catch(() => {}); // another tab may have changed the survey
        setStatus(error.message, true);
      })
      .then(() => {
        this.renderCommands();
        document.body.ariaBusy = --this.#pendingCount > 0;
      });
  }

  async initialize() {
    this.overview = await getJson("overview");
    $("survey").textContent = this.overview.survey;
    $("reviewer").value = this.overview.reviewer;
    if (!this.overview.deployments.length) throw new Error("this survey has no frames to review");
    this.history.restore();
    if (!this.availableViews.includes(this.view)) return this.showView(this.availableViews[0]);
    await this.view.reload();
    this.#speciesNames = (await getJson("species")).names;
  }

  async refreshOverview() {
    const overview = await getJson("overview");
    if (overview.token !== this.overview.token) throw new Error("this address now has another survey or model: reload the page");
    this.overview = overview;
    this.history.render();
    for (const view of this.views) view.renderSidebar?.();
  }

  async reload() {
    await this.refreshOverview();
    await this.view.reload();
  }

  /** Switches to `view` at once, so that it receives the next keys, and enqueues `load` to fill it. */
  showView(view, load = () => this.reload()) {
    this.view.pause?.();
    this.#viewIndex = this.views.indexOf(view);
    for (const { id } of this.views) $(id).hidden = id !== view.id;
    this.enqueueTask(load);
  }

  async submitChange(request) {
    const { change, summary } = await this.#post("correct", request);
    this.history.recordChange(change);
    setStatus(summary);
    await this.reload();
  }

  async undoChange(change = this.history.nextUndo) {
    if (!change) throw new Error("there is nothing to undo");
    const response = await this.#post("undo", { change });
    this.history.recordUndo(change);
    await this.#showResponse("undone", response);
  }

  async redoChange(change = this.history.nextRedo) {
    if (!change) throw new Error("there is nothing to redo");
    const response = await this.#post("redo", { change });
    this.history.recordRedo(change);
    await this.#showResponse("redone", response);
  }

  async exportTables(message = "the tables are up to date") {
    setStatus("updating the tables");
    const { notes } = await this.#post("export");
    setStatus([message, ...notes.map((note) => note.replace(/\.$/, ""))].join(". "));
  }

  /** Opens the dialog before it returns, and resolves to a name or to null. */
  async promptForName(prompt, completions = null) {
    if (completions) return promptForName(prompt, completions);
    const classNames = this.overview?.classes.map(({ name }) => name) ?? [];
    const recentNames = this.#recentNames.filter((name) => classNames.includes(name));
    const name = await promptForName(prompt, [...new Set([...recentNames, ...classNames, ...this.#speciesNames])]);
    if (name) this.#recentNames.unshift(name);
    return name;
  }

  async #showResponse(verb, { summary, frame }) {
    await this.refreshOverview();
    await this.view.showChange(frame);
    setStatus(`${verb}: ${summary}`);
  }

  #post(path, request = {}) {
    return postJson(path, { ...request, reviewer: $("reviewer").value, token: this.overview.token });
  }
}
