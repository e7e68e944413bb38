// Plays a deployment's video at its own rate, and drops frames if the server is slower than that.

import { $, isSameFrame, sleep } from "./common.js";
import { loadFrame } from "./frame_loader.js";

export class Player {
  #run = null;

  get isPlaying() {
    return this.#run !== null;
  }

  /** Stops at once: no frame is displayed after this call. */
  stop() {
    this.#run = null;
  }

  /** Passes the frames after `frame` to `showFrame`. Resolves to true if it reached `lastRow`'s end. */
  async play(frame, lastRow, showFrame) {
    const run = (this.#run = {});
    let seconds = frame.video.seconds, dueTime = performance.now();
    while (this.#run === run) {
      const speed = Number($("speed").value), { rate } = frame.video;
      const step = Math.max(Math.floor(((performance.now() - dueTime) / 1000) * speed * rate), 1) / rate;
      [seconds, dueTime] = [seconds + step, dueTime + (1000 * step) / speed];
      const next = await loadFrame("frame_at", { deployment: frame.deployment, seconds }, true);
      await sleep(dueTime - performance.now());
      if (this.#run !== run) break;
      if (!next.video || (isSameFrame(next, frame) && next.row >= lastRow)) return true;
      showFrame((frame = next));
    }
    return false;
  }
}
