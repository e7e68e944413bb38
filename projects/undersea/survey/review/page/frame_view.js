// The view of one frame: navigation, playback, and the edits of its animals.
// A peak is a frame to review: one that sets a MaxN, or whose confirmation was reopened.

import { $, ARROW_DIRECTIONS, clamp, createElement, createSwatch, getJson, isSameFrame, setStatus } from "./common.js";
import { loadFrame, prefetchImages } from "./frame_loader.js";
import { Player } from "./player.js";
import { ProposalStrip } from "./proposals.js";
import { Timeline } from "./timeline.js";
import { FrameViewer } from "./viewer.js";

const MIN_DISPLAY_TIME = 300; // ms before a frame can be confirmed, so that a double press confirms one

export class FrameView {
  id = "frames";
  label = "Frames";
  #player = new Player();
  #proposals = new ProposalStrip();
  #peakId = null;
  #advanceTime = -Infinity; // when a confirmation last led to another frame
  #seekRow = null;
  #isPlayQueued = false;
  #chart = null; // the server's timeline, with the `overview` and the `deployment` that it is of

  constructor(review) {
    this.review = review;
    this.timeline = new Timeline((row) => this.#seek(row));
    this.viewer = new FrameViewer({
      getColour: (name) => review.getColour(name),
      onDragStart: () => this.pause(),
      onDragEnd: (hasShift) => {
        const draft = this.#prepareDraft(hasShift);
        review.enqueueTask(async () => this.#saveDraft(await draft));
      },
      onClick: (animal) => review.enqueueTask(() => this.viewer.selectAnimal(animal)), // queued edits keep their selection
    });
    this.frameCommands = this.#createFrameCommands();
    this.draftCommands = this.#createDraftCommands();
    this.proposalCommands = [
      { key: "Enter", label: "Add to the marked frames", group: "proposals", isPrimary: true, prepare: () => this.#proposals.takeMarked(), action: (request) => this.#acceptProposals(request) },
      { key: "a", label: "Mark all", group: "proposals", prepare: () => this.#proposals.markAll() },
      { key: "Escape", label: "Discard", group: "proposals", prepare: () => this.#proposals.close() },
    ];
  }

  get commands() {
    return this.viewer.draft ? this.draftCommands : this.#proposals.target ? this.proposalCommands : this.frameCommands;
  }

  get frame() {
    return this.viewer.frame;
  }

  get #deployment() {
    return this.review.overview.deployments[this.frame.deployment];
  }

  get #peaks() {
    return this.review.overview.deployments.flatMap(({ peaks, reopened }, deployment) => [
      ...peaks.map((peak) => ({ ...peak, deployment, id: peak.name })),
      ...reopened.filter((row) => !peaks.some((peak) => peak.row === row)).map((row) => ({ deployment, row, id: row, confirmed: false, isReopened: true })),
    ]);
  }

  get #peak() {
    return this.#peaks.find(({ deployment, id }) => deployment === this.frame?.deployment && id === this.#peakId);
  }

  async reload() {
    if (!this.frame) return this.#goToPeak(this.#findOpenPeak() ?? this.#peaks[0]);
    await this.showChange(this.frame.key);
  }

  async showChange(key, selectedKey = null) {
    if (selectedKey) this.viewer.selected = { key: selectedKey };
    await this.#loadFrame("frame_by_key", { deployment: this.frame?.deployment ?? 0, key: key ?? this.frame.key });
  }

  /** Stops on the frame that is displayed, and then replaces its preview with the full image. */
  pause() {
    this.#isPlayQueued = false;
    if (!this.#player.isPlaying) return;
    this.#player.stop();
    this.review.enqueueTask(() => this.reload());
  }

  renderSidebar() {
    const peaks = this.#peaks, maxima = peaks.filter(({ isReopened }) => !isReopened), current = this.#peak;
    $("progress").textContent = `${maxima.filter(({ confirmed }) => confirmed).length} of ${maxima.length} MaxN confirmed`;
    const createButton = (peak) => {
      const onclick = () => this.review.showView(this, () => this.#goToPeak(peak));
      const isCurrent = peak.deployment === current?.deployment && peak.id === current.id;
      const attributes = { class: peak.isReopened ? "reopened" : peak.confirmed ? "confirmed" : "", tabindex: -1, "aria-current": isCurrent, onclick };
      if (peak.isReopened) return createElement("button", attributes, createElement("span", {}, `reopened: image ${peak.row + 1}`));
      const name = createElement("span", {}, createSwatch(this.review.getColour(peak.name)), peak.name ?? "no animals");
      return createElement("button", attributes, name, `${peak.maxn}${peak.confirmed ? " ✓" : ""}`);
    };
    const groups = [...Map.groupBy(peaks, ({ deployment }) => deployment)];
    const { deployments } = this.review.overview;
    $("peaks").replaceChildren(...groups.flatMap(([index, group]) => [createElement("h3", {}, deployments[index].name), ...group.map(createButton)]));
    $("peaks").querySelector('[aria-current="true"]')?.scrollIntoView({ block: "nearest" });
  }

  #createFrameCommands() {
    const { viewer, review } = this, isVideo = () => Boolean(this.frame?.video);
    const createEditCommands = (key, label, action, prepare) => [
      { key, label, group: "animal", prepare, isDisabled: () => !viewer.selected, action: (name) => this.#editSelection(action, $("whole-track").checked, name) },
      { key: `Shift+${key}`, label: `${label} the whole track`, prepare, action: (name) => this.#editSelection(action, true, name) },
    ];
    const navigation = { isRepeatable: true, group: "navigation", hidesKey: true };
    return [
      { key: "Enter", label: "Confirm frame", group: "confirm", isPrimary: true, prepare: () => ({ frame: this.frame, time: performance.now() }), action: (seen) => this.#confirmFrame(seen) },
      { ...navigation, key: "ArrowLeft", label: "Back", action: () => this.#stepRow(-1) },
      { key: " ", label: "Play", group: "navigation", keepsPlaying: true, isActive: () => this.#player.isPlaying, isDisabled: () => !isVideo(), prepare: () => this.#togglePlayback() },
      { ...navigation, key: "ArrowRight", label: "Next", action: () => this.#stepRow(1) },
      { key: ",", label: "Previous frame of the video", isRepeatable: true, action: () => this.#stepVideoFrame(-1) },
      { key: ".", label: "Next frame of the video", isRepeatable: true, action: () => this.#stepVideoFrame(1) },
      { key: "[", label: "Previous MaxN", action: () => this.#stepPeak(-1) },
      { key: "]", label: "Next MaxN", action: () => this.#stepPeak(1) },
      { key: "p", label: "Return to the peak", action: () => this.#goToPeak(this.#peak) },
      { key: "Tab", label: "Select the next animal", action: () => viewer.selectNext(1) },
      { key: "Shift+Tab", action: () => viewer.selectNext(-1) },
      ...createEditCommands("r", "Name", "rename", () => review.promptForName("Name the selected animal")),
      ...createEditCommands("d", "Delete", "delete"),
      ...createEditCommands("a", "Accept", "accept"),
      { key: "Delete", action: () => this.#editSelection("delete", $("whole-track").checked) },
      { key: "n", label: "Add a box with the keys", prepare: () => this.frame && viewer.startDraft() },
      { key: "m", label: "Move the selected box", prepare: () => viewer.selected && viewer.startDraft(viewer.selected) },
      { key: "f", label: "Faint", group: "display", keepsPlaying: true, isActive: () => viewer.showsUncounted, action: () => this.#toggleUncounted() },
      { key: "h", label: "Outlines", group: "display", keepsPlaying: true, isActive: () => !$("viewer").classList.contains("no-overlay"), action: () => $("viewer").classList.toggle("no-overlay") },
      { key: "+", label: "Zoom in", keepsPlaying: true, action: () => viewer.zoomBy(2) },
      { key: "=", keepsPlaying: true, action: () => viewer.zoomBy(2) },
      { key: "-", label: "Zoom out", keepsPlaying: true, action: () => viewer.zoomBy(0.5) },
      ...ARROW_DIRECTIONS.map(([key, [dx, dy]]) => ({ key: `Shift+${key}`, label: dx > 0 && "Pan", isRepeatable: true, action: () => viewer.panBy(dx / 4, dy / 4) })),
    ];
  }

  #createDraftCommands() {
    const { viewer } = this, action = (draft) => this.#saveDraft(draft);
    return [
      { key: "Enter", label: "Save the box", group: "draft", isPrimary: true, prepare: () => this.#prepareDraft(false), action },
      { key: "Shift+Enter", label: "Save it, and propose its track", prepare: () => this.#prepareDraft(true), action },
      { key: "Escape", label: "Cancel. The arrows move the box, and with Shift resize it", group: "draft", prepare: () => viewer.clearDraft() },
      ...ARROW_DIRECTIONS.flatMap(([key, direction]) => [false, true].map((resizes) => (
        { key: resizes ? `Shift+${key}` : key, isRepeatable: true, prepare: () => viewer.adjustDraft(...direction, resizes) }
      ))),
    ];
  }

  // Navigation

  async #loadFrame(path, query) {
    const frame = await loadFrame(path, query), { overview } = this.review, { deployment, row } = frame;
    if (this.#chart?.overview !== overview || this.#chart.deployment !== deployment) {
      this.#chart = { ...(await getJson("timeline", { deployment })), overview, deployment };
      this.timeline.render(this.#chart, overview.deployments[deployment], (name) => this.review.getColour(name));
    }
    this.#showFrame(frame);
    this.renderSidebar();
    if (frame.imageError) setStatus(frame.imageError, true);
    const nextPeak = this.#peaks.find((peak) => !peak.confirmed && (peak.deployment !== deployment || peak.row !== row));
    const [next, previous] = [1, -1].map((step) => ({ deployment, row: clamp(row + step, 0, this.#deployment.frames - 1) }));
    prefetchImages([next, ...(nextPeak ? [{ deployment: nextPeak.deployment, row: nextPeak.row }] : []), previous]);
  }

  #showFrame(frame) {
    this.viewer.showFrame(frame);
    this.timeline.setCursor(frame);
    if (this.review.view !== this) return;
    const groups = [...Map.groupBy(frame.animals.filter(({ counts }) => counts), ({ name }) => name)];
    const counts = groups.map(([name, { length }]) => createElement("span", {}, createSwatch(this.review.getColour(name)), `${length} ${name}`));
    $("title").replaceChildren(this.#deployment.name, ...(counts.length ? counts : [createElement("span", {}, "no animals")]));
    const peak = this.#peak;
    const peakText = !peak || peak.isReopened ? null
      : peak.row === frame.row && frame.has_row ? (peak.name ? `sets the MaxN of ${peak.name}` : "is where an animal is likeliest")
      : peak.name && `the MaxN of ${peak.name}, ${peak.maxn}, is in another frame`;
    const status = frame.confirmed ? `confirmed by ${frame.confirmed}` : frame.is_reopened && "reopened: it differs from what was confirmed";
    const position = frame.is_sampled ? `${frame.row + 1} of ${this.#deployment.frames}` : "between samples";
    $("subtitle").textContent = [frame.time, position, status, peakText, frame.file !== this.#deployment.name && frame.file].filter(Boolean).join(" · ");
  }

  #goToRow(row, deployment = this.frame.deployment) {
    this.#proposals.close();
    return this.#loadFrame("frame", { deployment, row: clamp(row, 0, this.review.overview.deployments[deployment].frames - 1) });
  }

  async #goToPeak(peak) {
    if (!peak) return;
    this.#peakId = peak.id;
    this.viewer.view.zoom = 1;
    await this.#goToRow(peak.row, peak.deployment);
  }

  #stepRow(step) {
    return this.#goToRow(this.frame.row + (step < 0 && !this.frame.has_row ? 0 : step));
  }

  #stepVideoFrame(step) {
    const { deployment, video } = this.frame;
    return video ? this.#loadFrame("frame_at", { deployment, seconds: video.seconds + step / video.rate }) : this.#stepRow(step);
  }

  #stepPeak(step) {
    const peaks = this.#peaks, current = this.#peak;
    const index = peaks.findIndex(({ deployment, id }) => deployment === this.frame.deployment && (!current || id === current.id));
    return this.#goToPeak(peaks.at((index + step) % peaks.length));
  }

  /** Goes to `row`. During a drag, the rows that pass while one is loading are skipped. */
  #seek(row) {
    this.pause();
    const isQueued = this.#seekRow !== null;
    this.#seekRow = row;
    if (isQueued) return;
    this.review.enqueueTask(() => {
      const latestRow = this.#seekRow;
      this.#seekRow = null;
      return this.#goToRow(latestRow);
    });
  }

  #togglePlayback() {
    if (this.#player.isPlaying || this.#isPlayQueued) return this.pause();
    this.#isPlayQueued = true;
    this.review.enqueueTask(() => {
      const starts = this.#isPlayQueued && this.frame.video;
      this.#isPlayQueued = false;
      if (!starts) return;
      this.#player.play(this.frame, this.#deployment.frames - 1, (frame) => this.#showFrame(frame)).then(
        (hasEnded) => hasEnded && this.pause(),
        () => this.pause(), // whose reload reports the cause
      );
    });
  }

  #toggleUncounted() {
    this.viewer.showsUncounted = !this.viewer.showsUncounted;
    this.viewer.showFrame(this.frame);
  }

  /** Returns the current peak if it is unconfirmed, or else the first from this deployment on. */
  #findOpenPeak() {
    if (this.#peak?.confirmed === false) return this.#peak;
    const open = this.#peaks.filter((peak) => !peak.confirmed);
    return open.find((peak) => peak.deployment >= (this.frame?.deployment ?? 0)) ?? open[0];
  }

  // Edits

  #requireSelection() {
    if (!this.viewer.selected) throw new Error("select an animal first, with a click or with Tab");
    return this.viewer.selected;
  }

  async #editSelection(action, wholeTrack, name) {
    if (name !== null) await this.review.submitChange({ action, targets: [this.#requireSelection().key], whole_track: wholeTrack, name });
  }

  async #prepareDraft(hasShift) {
    const { draft } = this.viewer, proposesTrack = hasShift || $("whole-track").checked;
    return { ...draft, proposesTrack, name: draft.animal?.name ?? (await this.review.promptForName("Name the new animal")) };
  }

  async #saveDraft({ frame, box, animal, name, proposesTrack }) {
    this.viewer.clearDraft();
    if (!name) return;
    if (animal) return this.review.submitChange({ action: "move", targets: [animal.key], box });
    await this.review.submitChange({ action: "add", frame: frame.key, box, name });
    if (!proposesTrack || !frame.video || !isSameFrame(frame, this.frame)) return;
    const getDistance = (other) => Math.hypot(...other.box.map((value, edge) => value - box[edge]));
    const [added] = this.frame.animals.filter(({ counts }) => counts).sort((a, b) => getDistance(a) - getDistance(b));
    const { proposals } = await getJson("proposals", { key: added.key });
    if (proposals.length) this.#proposals.open(added.key, proposals);
    setStatus(proposals.length ? "mark the proposals that show this animal" : "added. It was not found in the adjacent frames");
  }

  async #acceptProposals({ target, boxes }) {
    if (!boxes.length) throw new Error("mark the proposals that show this animal, or discard them with Esc");
    await this.review.submitChange({ action: "extend", targets: [target], boxes });
  }

  /** Confirms the frame that was displayed when the command was given, and goes to the next. */
  async #confirmFrame({ frame: seenFrame, time }) {
    if (!isSameFrame(seenFrame, this.frame) || time < this.#advanceTime + MIN_DISPLAY_TIME) return;
    const { key, animals, imageError, time: videoTime } = this.frame;
    if (imageError) throw new Error(`a frame without its image cannot be confirmed. ${imageError}`);
    await this.review.submitChange({ action: "confirm", frame: key, targets: animals.filter(({ counts }) => counts).map((animal) => animal.key) });
    const confirmedRows = new Set(this.#chart.confirmed), nextPeak = this.#findOpenPeak();
    let row = this.frame.row;
    while (confirmedRows.has(row)) row++;
    if (videoTime === null && row < this.#deployment.frames) await this.#goToRow(row);
    else if (nextPeak) await this.#goToPeak(nextPeak);
    else await this.review.exportTables("every MaxN is confirmed, and the tables are up to date");
    this.#advanceTime = performance.now();
  }
}
