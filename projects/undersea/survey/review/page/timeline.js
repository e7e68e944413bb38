// A chart of a deployment's counts, with its peaks, its confirmed frames and the displayed frame.

import { $, clamp, createElement } from "./common.js";

const BASELINE = 84, TOP = 12; // in a view box that is 100 high, and has one unit of width for each row

export class Timeline {
  #frameCount = 1;
  #cursor = createElement("path", { class: "cursor" });

  /** `onSeek` is called with a row when the chart is clicked or dragged. */
  constructor(onSeek) {
    const svg = $("timeline");
    const seek = (event) => {
      const { left, width } = svg.getBoundingClientRect();
      onSeek(clamp(Math.floor(((event.clientX - left) / width) * this.#frameCount), 0, this.#frameCount - 1));
    };
    svg.onpointerdown = (event) => {
      svg.setPointerCapture(event.pointerId);
      seek(event);
    };
    svg.onpointermove = (event) => svg.hasPointerCapture(event.pointerId) && seek(event);
  }

  render({ lines, bin_size: binSize, confirmed }, { frames, peaks, reopened }, getColour) {
    this.#frameCount = frames;
    const maxCount = Math.max(...peaks.map(({ maxn }) => maxn), 1), toY = (count) => BASELINE - ((BASELINE - TOP) * count) / maxCount;
    const createLine = ({ name, counts }) => {
      const steps = counts.map((count, index) => `V${toY(count)}H${Math.min((index + 1) * binSize, frames)}`);
      return createElement("path", { stroke: getColour(name), d: `M0 ${toY(counts[0])}${steps.join("")}` });
    };
    const createPeak = ({ name, maxn, row }) => createElement("path", { class: "peak", stroke: getColour(name), d: `M${row + 0.5} ${toY(maxn)}v0.01` });
    const createTicks = (name, rows) => createElement("path", { class: name, d: rows.map((row) => `M${row + 0.5} 100V${BASELINE + 3}`).join("") });
    $("timeline").setAttribute("viewBox", `0 0 ${frames} 100`);
    $("timeline").replaceChildren(...lines.map(createLine), this.#cursor, ...peaks.map(createPeak), createTicks("confirmed", confirmed), createTicks("reopened", reopened));
  }

  setCursor({ row, key }) {
    this.#cursor.setAttribute("d", `M${Math.min(row + 0.5 + (key[1] % 1), this.#frameCount)} 0V100`);
  }
}
