// Displays a frame with its animals, and handles zooming, selection, and drawing or moving a box.

import { $, clamp, createElement, isSameFrame } from "./common.js";

const MAX_ZOOM = 32;
const MIN_DRAG_DISTANCE = 4, FONT_SIZE = 12, HANDLE_SIZE = 8; // screen pixels

export class FrameViewer {
  view = { zoom: 1, x: 0.5, y: 0.5 }; // the centre, as fractions of the image size
  frame = null;
  selected = null;
  showsUncounted = false;
  draft = null; // a box that is not saved: { frame, box, animal }. `animal` is null for a new one.

  /** `onDragEnd` is called when a drag completes `draft`, with whether Shift was held. `onClick` gets the animal, if any. */
  constructor({ getColour, onDragStart, onDragEnd, onClick }) {
    Object.assign(this, { getColour, onDragStart, onDragEnd, onClick });
    const svg = $("viewer");
    svg.onpointerdown = (event) => this.#startDrag(event);
    svg.oncontextmenu = (event) => event.preventDefault();
    svg.onwheel = (event) => {
      event.preventDefault();
      this.zoomBy(event.deltaY < 0 ? 1.25 : 0.8, this.#toImagePoint(event));
    };
    $("brightness").oninput = $("contrast").oninput = () => {
      $("image").style.filter = `brightness(${$("brightness").value}) contrast(${$("contrast").value})`;
    };
    new ResizeObserver(() => this.render()).observe(svg);
  }

  get visibleAnimals() {
    return this.frame.animals.filter((animal) => animal.counts || this.showsUncounted);
  }

  /** Displays a frame. The selection moves to the animal with the same id or track. */
  showFrame(frame) {
    const previous = this.selected;
    if (!isSameFrame(frame, this.draft?.frame)) this.draft = null;
    this.frame = frame;
    const isSame = ({ key, track }) => key[0] === previous.key[0] && (key[2] === previous.key[2] || (track && track === previous.track));
    this.selected = (previous && this.visibleAnimals.find(isSame)) ?? null;
    this.render();
  }

  selectAnimal(animal) {
    this.selected = this.frame.animals.find(({ key }) => key[2] === animal?.key[2]) ?? null;
    this.render();
  }

  selectNext(step) {
    const animals = this.visibleAnimals, index = animals.indexOf(this.selected);
    this.selected = animals.at((index < 0 && step < 0 ? -1 : index + step) % animals.length) ?? null;
    this.zoomBy(1);
  }

  /** Zooms around the fixed `point`, or else centres the selected animal. */
  zoomBy(factor, point = null) {
    const { view, frame, selected } = this, zoom = clamp(view.zoom * factor, 1, MAX_ZOOM);
    if (point) {
      view.x += (point[0] / frame.width - view.x) * (1 - view.zoom / zoom);
      view.y += (point[1] / frame.height - view.y) * (1 - view.zoom / zoom);
    } else if (selected) {
      const [x1, y1, x2, y2] = selected.box;
      Object.assign(view, { x: (x1 + x2) / 2 / frame.width, y: (y1 + y2) / 2 / frame.height });
    }
    view.zoom = zoom;
    this.render();
  }

  panBy(dx, dy) {
    this.view.x += dx / this.view.zoom;
    this.view.y += dy / this.view.zoom;
    this.render();
  }

  /** Starts a draft for `adjustDraft`: the box of `animal`, or else a new one at the view's centre. */
  startDraft(animal = null) {
    const { view, frame } = this, size = frame.height / view.zoom / 16, [x, y] = [view.x * frame.width, view.y * frame.height];
    this.draft = { frame, animal, box: animal?.box ?? [x - 1.5 * size, y - size, x + 1.5 * size, y + size] };
    this.render();
  }

  clearDraft() {
    this.draft = null;
    this.render();
  }

  adjustDraft(dx, dy, resizes) {
    const step = this.frame.height / this.view.zoom / 80;
    const [x1, y1, x2, y2] = this.draft.box.map((value, index) => value + (resizes && index < 2 ? 0 : step * (index % 2 ? dy : dx)));
    this.draft.box = [x1, y1, Math.max(x2, x1 + 2), Math.max(y2, y1 + 2)];
    this.render();
  }

  render() {
    if (!this.frame || !$("viewer").clientWidth) return;
    const { view, frame } = this, halfSize = 0.5 / view.zoom;
    Object.assign(view, { x: clamp(view.x, halfSize, 1 - halfSize), y: clamp(view.y, halfSize, 1 - halfSize) });
    const corner = [(view.x - halfSize) * frame.width, (view.y - halfSize) * frame.height];
    $("viewer").setAttribute("viewBox", [...corner, frame.width / view.zoom, frame.height / view.zoom].join(" "));
    const matrix = $("viewer").getCTM();
    this.#drawImage(matrix);

    const getArea = ({ box }) => (box[2] - box[0]) * (box[3] - box[1]), countsByName = new Map(), ordinals = new Map();
    for (const animal of frame.animals.filter(({ counts }) => counts)) {
      countsByName.set(animal.name, (countsByName.get(animal.name) ?? 0) + 1);
      ordinals.set(animal, countsByName.get(animal.name));
    }
    const largestFirst = this.visibleAnimals.sort((a, b) => getArea(b) - getArea(a));
    $("animals").replaceChildren(...largestFirst.map((animal) => this.#createShape(animal, ordinals.get(animal), FONT_SIZE / matrix.a)));
    const box = this.draft?.box ?? this.selected?.box;
    $("handles").replaceChildren(...(box ? createHandles(box, HANDLE_SIZE / matrix.a) : []));
  }

  #drawImage(matrix) {
    const canvas = $("image"), { bitmap, width, height } = this.frame;
    Object.assign(canvas, { width: canvas.clientWidth * devicePixelRatio, height: canvas.clientHeight * devicePixelRatio });
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.transform(matrix.a, 0, 0, matrix.d, matrix.e, matrix.f);
    if (bitmap) context.drawImage(bitmap, 0, 0, width, height);
  }

  /** The caption is only a number, so that it hides no neighbour. The pointer reveals the name. */
  #createShape(animal, ordinal, fontSize) {
    const [x1, y1, x2, y2] = animal.box;
    const rings = animal.polygons.length ? animal.polygons : [[x1, y1, x2, y1, x2, y2, x1, y2].join(" ")];
    // The caption goes above the topmost vertex, since a box corner may be nearer to another animal.
    const points = rings.join(" ").split(" ").map(Number), yValues = points.filter((_, index) => index % 2);
    const top = Math.min(...yValues), position = { x: points[2 * yValues.indexOf(top)], y: Math.max(top - fontSize / 3, fontSize) };
    const details = createElement("tspan", {}, ` ${animal.name}${animal.counts ? "" : ` ${Math.round(100 * animal.score)}%`}`);
    const group = createElement(
      "g",
      { class: `animal${animal.counts ? "" : " uncounted"}${animal === this.selected ? " selected" : ""}`, color: this.getColour(animal.name) },
      ...rings.map((points) => createElement("polygon", { points })),
      createElement("rect", toRectAttributes(animal.box)),
      createElement("text", { ...position, "font-size": fontSize }, String(ordinal ?? "?"), details),
    );
    return Object.assign(group, { animal });
  }

  #toImagePoint(event) {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform($("viewer").getScreenCTM().inverse());
    return [point.x, point.y];
  }

  /** The left button selects, draws a box, or drags the selected box or its corner. The others pan. */
  #startDrag(downEvent) {
    if (!this.frame) return;
    const svg = $("viewer"), { frame, view } = this, [x, y] = this.#toImagePoint(downEvent), { movedEdges } = downEvent.target;
    const start = movedEdges ? this.draft ?? { animal: this.selected, box: this.selected.box } : { animal: null, box: [x, y, x, y] };
    const clicked = document.elementsFromPoint(downEvent.clientX, downEvent.clientY).map((node) => node.parentNode?.animal).find(Boolean);
    let hasMoved = false;
    if (downEvent.button === 0) this.onDragStart();
    svg.setPointerCapture(downEvent.pointerId);
    svg.onpointermove = (event) => {
      const [toX, toY] = this.#toImagePoint(event);
      if (downEvent.button !== 0) return this.panBy(((x - toX) / frame.width) * view.zoom, ((y - toY) / frame.height) * view.zoom);
      hasMoved ||= Math.hypot(event.clientX - downEvent.clientX, event.clientY - downEvent.clientY) >= MIN_DRAG_DISTANCE;
      if (!hasMoved) return;
      const [x1, y1, x2, y2] = start.box.map((value, edge) => value + ((movedEdges ?? [2, 3]).includes(edge) ? (edge % 2 ? toY - y : toX - x) : 0));
      this.draft = { frame, animal: start.animal, box: [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)] };
      this.render();
    };
    svg.onpointerup = (event) => {
      svg.onpointermove = svg.onpointerup = null;
      if (hasMoved && this.draft) return this.onDragEnd(event.shiftKey);
      if (downEvent.button !== 0) return;
      this.clearDraft();
      this.onClick(clicked);
    };
  }
}

const toRectAttributes = ([x1, y1, x2, y2]) => ({ x: x1, y: y1, width: x2 - x1, height: y2 - y1 });

/** Returns a rectangle for `box` and one outside each corner. Each has the indices of the edges that it moves. */
function createHandles(box, size) {
  const createHandle = (movedEdges, attributes) => Object.assign(createElement("rect", attributes), { movedEdges });
  const corners = [[0, 1], [2, 1], [0, 3], [2, 3]].map(([xEdge, yEdge]) => {
    const [x, y] = [xEdge, yEdge].map((edge) => box[edge] - size * (edge < 2 ? 0.8 : 0.2));
    return createHandle([xEdge, yEdge], { x, y, width: size, height: size });
  });
  return [createHandle([0, 1, 2, 3], { class: "box", ...toRectAttributes(box) }), ...corners];
}
