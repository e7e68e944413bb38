// Loads a frame together with its decoded image, so that both are displayed at once.

import { getJson } from "./common.js";

/** Returns the server's frame with a `bitmap`, or else with an `imageError`. */
export async function loadFrame(path, query, isPreview = false) {
  const frame = await getJson(path, query);
  const response = await fetch(frame.image + (isPreview ? "&preview=1" : ""));
  if (!response.ok) return { ...frame, imageError: (await response.json()).error };
  return { ...frame, isPreview, bitmap: await createImageBitmap(await response.blob()) };
}

let latestPrefetch = null;

/** Puts images into the browser's cache, one at a time. A later call cancels the rest. */
export async function prefetchImages(positions) {
  latestPrefetch = positions;
  try {
    for (const position of positions) {
      if (latestPrefetch === positions) await (await fetch((await getJson("frame", position)).image)).blob();
    }
  } catch {
    // The error is reported if that frame is displayed.
  }
}
