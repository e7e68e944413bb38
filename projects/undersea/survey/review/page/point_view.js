// Random points to label, one at a time, beside the cover that they correct.

import { $, clamp, createElement, formatCount, getJson, setStatus, updateChildren } from "./common.js";

const CLASS_KEYS = [..."1234567890abcdefhijklmopqrstvwxy"]; // G, N, U and Z have other commands
const MIN_DISPLAY_TIME = 150; // ms before a point can be labelled, so that a double press labels one
const CLOSE_UP_SIDE = 720, MARKER_COLOUR = "#ffd21f";

export class PointView {
  id = "points";
  label = "Points";
  #deployment = 0;
  #names = []; // only grows, so that each key keeps its meaning
  #point = null; // the displayed one, until a key labels it
  #displayTime = 0;
  #displayedUrl = null;

  constructor(review) {
    this.review = review;
    $("point-deployment").onchange = ({ target }) => review.enqueueTask(() => this.#showDeployment(Number(target.value)));
  }

  get isAvailable() {
    return Boolean(this.review.overview?.has_points);
  }

  get commands() {
    const createLabelCommand = (name, index) => ({ key: CLASS_KEYS[index], label: name, group: `class ${index}`, prepare: () => this.#takePoint(), action: (point) => this.#labelPoint(point, name) });
    const promptForLabel = async () => [this.#takePoint(0), await this.review.promptForName("Label the point", this.#names)];
    return [
      ...this.#names.slice(0, CLASS_KEYS.length).map(createLabelCommand),
      { key: "n", label: "Another class", group: "name", isPrimary: true, prepare: promptForLabel, action: ([point, name]) => (name ? this.#labelPoint(point, name) : this.reload()) },
      { key: ",", label: "Previous deployment", action: () => this.#showDeployment(this.#deployment - 1) },
      { key: ".", label: "Next deployment", action: () => this.#showDeployment(this.#deployment + 1) },
    ];
  }

  async reload() {
    const { deployments } = this.review.overview;
    this.#point = null;
    this.#deployment = clamp(this.#deployment, 0, deployments.length - 1);
    const state = await getJson("points", { deployment: this.#deployment }), { point } = state;
    this.#names = [...new Set([...this.#names, ...state.names])];
    updateChildren($("point-deployment"), deployments.map(({ name }, value) => createElement("option", { value }, name)));
    $("point-deployment").value = this.#deployment;
    this.#renderCover(state);
    const bitmaps = point && (await Promise.all([point.close_up, point.context].map(loadBitmap)));
    if (this.review.view !== this) return;
    $("title").textContent = deployments[this.#deployment].name;
    $("subtitle").textContent = point ? `What is under the cross? · ${point.source}` : "";
    $("point-images").hidden = !point;
    if (!point) return setStatus("no image of this deployment is at its recorded path", true);
    drawCloseUp(point, bitmaps[0]);
    drawContext(point, bitmaps[1]);
    if (point.close_up.url !== this.#displayedUrl) this.#displayTime = performance.now();
    [this.#point, this.#displayedUrl] = [point, point.close_up.url];
    for (const image of state.next_images) fetch(image.url).then((response) => response.blob(), () => {});
  }

  showChange() {
    return this.reload();
  }

  #showDeployment(index) {
    this.#deployment = index;
    return this.reload();
  }

  /** Returns the displayed point once, so that no key labels a point that the reviewer has not seen. */
  #takePoint(minDisplayTime = MIN_DISPLAY_TIME) {
    if (performance.now() < this.#displayTime + minDisplayTime) return null;
    const point = this.#point;
    this.#point = null;
    return point;
  }

  async #labelPoint(point, name) {
    if (!point) throw new Error("that key came before the point was displayed, so it labelled nothing");
    await this.review.submitChange({ action: "label_point", frame: point.frame, row: point.row, column: point.column, name });
  }

  #renderCover({ cover, point_count: pointCount }) {
    const createRow = ({ name, model, corrected }) => {
      const [value, low, high] = corrected ?? [model ?? 0, null, null];
      const bar = createElement("div", { class: "bar" }, low !== null && createElement("span", { style: { left: `${low}%`, right: `${100 - high}%` } }), createElement("b", { style: { left: `${value}%` } }));
      const limits = low !== null && createElement("small", {}, `${low.toFixed(1)}–${high.toFixed(1)}`);
      return createElement("li", {}, createElement("span", {}, name), createElement("b", {}, value.toFixed(1)), limits, bar);
    };
    $("cover-summary").textContent = pointCount ? `${formatCount(pointCount, "point")}: percent, with 95% intervals` : "The model's percentages, unchecked";
    $("cover").replaceChildren(...cover.map(createRow));
  }
}

async function loadBitmap({ url }) {
  const response = await fetch(url);
  if (!response.ok) throw new Error((await response.json()).error);
  return createImageBitmap(await response.blob());
}

/** Draws the crop with its point at the centre, also near an edge of the image. */
function drawCloseUp({ row, column, radius, close_up: { box: [left, top, right, bottom] } }, bitmap) {
  const context = resetCanvas("close-up", CLOSE_UP_SIDE, CLOSE_UP_SIDE), scale = CLOSE_UP_SIDE / (2 * radius + 1), centre = CLOSE_UP_SIDE / 2;
  context.drawImage(bitmap, ...[left - column + radius, top - row + radius, right - left, bottom - top].map((value) => value * scale));
  for (const [dx, dy] of [[1, 0], [-1, 0], [0, 1], [0, -1]]) {
    context.moveTo(centre + 10 * dx, centre + 10 * dy);
    context.lineTo(centre + 50 * dx, centre + 50 * dy);
  }
  strokeMarker(context, 3);
}

function drawContext({ row, column, radius, context: { box: [left, top, right] } }, bitmap) {
  const context = resetCanvas("context", bitmap.width, bitmap.height), scale = bitmap.width / (right - left);
  context.drawImage(bitmap, 0, 0);
  context.rect(...[column - left - radius, row - top - radius, 2 * radius + 1, 2 * radius + 1].map((value) => value * scale));
  strokeMarker(context, bitmap.width / 250);
}

function resetCanvas(id, width, height) {
  return Object.assign(Object.assign($(id), { width, height }).getContext("2d"), { imageSmoothingQuality: "high" });
}

function strokeMarker(context, width) {
  Object.assign(context, { strokeStyle: "#000", lineWidth: 2 * width }).stroke();
  Object.assign(context, { strokeStyle: MARKER_COLOUR, lineWidth: width }).stroke();
}
