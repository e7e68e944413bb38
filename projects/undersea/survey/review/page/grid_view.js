// The survey's tracks as thumbnails, to name or delete many at once.

import { $, ARROW_DIRECTIONS, clamp, createElement, formatCount, getJson, updateChildren } from "./common.js";

const POLL_INTERVAL = 1000; // ms, while the server computes features

export class GridView {
  id = "tracks";
  label = "Tracks";
  #query = { page: 0, deployment: null, name: null, order: "time", reference: null };
  #result = { tracks: [], pages: 1 };
  #marks = new Map(); // tracks by id, on any page
  #cursor = 0;
  #pollTimer = null;

  constructor(review) {
    this.review = review;
    const setQuery = (changes) => review.enqueueTask(() => this.#changeQuery(changes));
    $("deployment-filter").onchange = ({ target }) => setQuery({ deployment: target.value ? Number(target.value) : null });
    $("name-filter").onchange = ({ target }) => setQuery({ name: target.value || null });
    $("order").onchange = ({ target }) => setQuery({ order: target.value, reference: this.#currentTrack?.id });
    const hasNoMarks = () => !this.#marks.size, paging = { group: "pages", isRepeatable: true, hidesKey: true };
    this.commands = [
      { key: "r", label: "Name", group: "edit", isPrimary: true, isDisabled: hasNoMarks, prepare: () => review.promptForName("Name the marked tracks"), action: (name) => name && this.#editMarked({ action: "rename", name }) },
      { key: "y", label: "Accept suggestions", group: "edit", isDisabled: () => ![...this.#marks.values()].some((track) => track.suggestion), action: () => this.#acceptSuggestions() },
      { key: "d", label: "Delete", group: "edit", isDisabled: hasNoMarks, action: () => this.#editMarked({ action: "delete" }) },
      { key: "a", label: "Mark unnamed", group: "marks", action: () => this.#markUnnamed() },
      { key: "Escape", label: "Unmark", group: "marks", isDisabled: hasNoMarks, action: () => this.#clearMarks() },
      { key: "Shift+r", label: "Rename class", group: "class", hidesKey: true, prepare: () => this.#promptForClassName(), action: (request) => this.#renameClass(request) },
      { ...paging, key: ",", label: "Previous page", isDisabled: () => this.#query.page === 0, action: () => this.#changeQuery({ page: this.#query.page - 1 }) },
      { ...paging, key: ".", label: "Next page", isDisabled: () => this.#query.page + 1 >= this.#result.pages, action: () => this.#changeQuery({ page: this.#query.page + 1 }) },
      { key: " ", label: "Mark the track", action: () => this.#toggleMark(this.#cursor) },
      { key: "Enter", label: "Open the track", prepare: () => this.#openTrack() },
      { key: "s", label: "Sort by similarity to the track", action: () => this.#changeQuery({ order: "similarity", reference: this.#currentTrack?.id }) },
      ...ARROW_DIRECTIONS.map(([key, direction]) => ({ key, isRepeatable: true, action: () => this.#moveCursor(...direction) })),
    ];
  }

  get #currentTrack() {
    return this.#result.tracks[this.#cursor];
  }

  async reload() {
    this.#result = await getJson("tracks", { query: this.#query });
    this.#query.page = this.#result.page;
    for (const track of this.#result.tracks) if (this.#marks.has(track.id)) this.#marks.set(track.id, track);
    this.#renderFilters();
    $("grid").replaceChildren(...this.#result.tracks.map((track) => this.#createTile(track)));
    this.#setCursor(this.#cursor);
    this.#schedulePoll();
  }

  showChange() {
    return this.reload();
  }

  #changeQuery(changes) {
    Object.assign(this.#query, { page: 0 }, changes);
    this.#cursor = 0;
    return this.reload();
  }

  /** Updates the progress. The tiles move only at the end, and not while any is marked. */
  #schedulePoll() {
    clearTimeout(this.#pollTimer);
    if (!this.#result.pending_features) return;
    this.#pollTimer = setTimeout(() => this.review.enqueueTask(async () => {
      if (this.review.view !== this) return;
      this.#result.pending_features = (await getJson("tracks", { query: this.#query })).pending_features;
      if (!this.#result.pending_features && !this.#marks.size) return this.reload();
      this.#renderHeading();
      this.#schedulePoll();
    }), POLL_INTERVAL);
  }

  #renderFilters() {
    const { deployments } = this.review.overview, { deployment, name, order } = this.#query;
    const createOptions = (entries) => [["", "all"], ...entries].map(([value, text]) => createElement("option", { value }, text));
    const counts = new Map([...(name ? [[name, 0]] : []), ...Object.entries(this.#result.track_counts).sort()]);
    updateChildren($("deployment-filter"), createOptions(deployments.map((item, index) => [index, item.name])));
    updateChildren($("name-filter"), createOptions([...counts].map(([value, count]) => [value, `${value} (${count})`])));
    [$("deployment-filter").value, $("name-filter").value, $("order").value] = [deployment ?? "", name ?? "", order];
  }

  #renderHeading() {
    if (this.review.view !== this) return;
    const { total, page, pages, pending_features: pendingCount, tracks } = this.#result;
    const suggests = this.#query.order === "suggestion";
    const hint = pendingCount ? `comparing ${formatCount(pendingCount, "more track")}`
      : !suggests ? "mark the tracks of one species, and name them together"
      : tracks.some((track) => track.suggestion || track.is_novel) ? "a suggestion counts only once you accept it"
      : "name a few tracks to get suggestions";
    $("title").textContent = formatCount(total, suggests ? "unnamed track" : "track");
    $("subtitle").textContent = `Page ${page + 1} of ${pages} · ${this.#marks.size} marked · ${hint}`;
  }

  #createTile(track) {
    const onclick = ({ shiftKey }) => this.review.enqueueTask(() => this.#markClicked(track.id, shiftKey)); // queued edits keep their marks
    const hint = track.suggestion ? `${track.suggestion}?` : track.is_novel && "unlike the named";
    const title = `${this.review.overview.deployments[track.deployment].name}, score ${Math.round(100 * track.score)}%`;
    return createElement(
      "button",
      { class: `tile${track.is_named ? " named" : ""}`, title, tabindex: -1, onclick, ondblclick: () => this.#openTrack() },
      createElement("img", { loading: "lazy", src: track.thumbnail, alt: "" }),
      hint ? createElement("em", {}, hint) : createElement("span", {}, track.name),
      createElement("small", {}, formatCount(track.frames, "frame")),
    );
  }

  #moveCursor(dx, dy) {
    const columnCount = getComputedStyle($("grid")).gridTemplateColumns.split(" ").length;
    this.#setCursor(this.#cursor + dx + dy * columnCount);
  }

  #setCursor(cursor) {
    this.#cursor = clamp(cursor, 0, Math.max(this.#result.tracks.length - 1, 0));
    [...$("grid").children].forEach((tile, index) => {
      tile.classList.toggle("current", index === this.#cursor);
      tile.ariaPressed = this.#marks.has(this.#result.tracks[index].id);
    });
    $("grid").children[this.#cursor]?.scrollIntoView({ block: "nearest" });
    this.#renderHeading();
    this.review.renderCommands();
  }

  /** Toggles a track's mark, or marks the range from the cursor. An earlier edit may have moved or removed its tile. */
  #markClicked(trackId, isRange) {
    const { tracks } = this.#result, index = tracks.findIndex(({ id }) => id === trackId);
    if (index < 0) return;
    if (!isRange) return this.#toggleMark(index);
    for (const track of tracks.slice(Math.min(this.#cursor, index), Math.max(this.#cursor, index) + 1)) this.#marks.set(track.id, track);
    this.#setCursor(index);
  }

  #toggleMark(index) {
    const track = this.#result.tracks[index];
    if (track && !this.#marks.delete(track.id)) this.#marks.set(track.id, track);
    this.#setCursor(index);
  }

  #clearMarks() {
    this.#marks.clear();
    this.#setCursor(this.#cursor);
  }

  /** Marks this page's unnamed tracks. It reloads first, since another tab may have named some. */
  async #markUnnamed() {
    await this.review.reload();
    for (const track of this.#result.tracks) if (!track.is_named) this.#marks.set(track.id, track);
    this.#setCursor(this.#cursor);
  }

  #openTrack() {
    const frames = this.review.getView("frames");
    this.review.showView(frames, () => frames.showChange(this.#currentTrack?.key.slice(0, 2), this.#currentTrack?.key));
  }

  async #editMarked(request, tracks = [...this.#marks.values()]) {
    if (!tracks.length) throw new Error("mark a track first, with a click or with Space");
    for (const { id } of tracks) this.#marks.delete(id);
    await this.review.submitChange({ ...request, targets: tracks.map(({ key }) => key), whole_track: true });
  }

  #acceptSuggestions() {
    const tracks = [...this.#marks.values()].filter(({ suggestion }) => suggestion);
    if (!tracks.length) throw new Error("sort by suggested name, and mark the tracks whose suggestion is right");
    return this.#editMarked({ action: "rename", names: tracks.map(({ suggestion }) => suggestion) }, tracks);
  }

  async #promptForClassName() {
    const oldName = this.#query.name ?? this.#currentTrack?.name;
    return { old_name: oldName, name: await this.review.promptForName(`Rename ${oldName ?? "a class"} everywhere. An existing name merges the two.`) };
  }

  async #renameClass(request) {
    if (!request.name || !request.old_name) return;
    this.#query.name = null;
    this.#marks.clear();
    await this.review.submitChange({ action: "rename_class", ...request });
  }
}
