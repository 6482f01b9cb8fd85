// Draws the heap maps that the slider selects. `map_section.rs` writes the data.

/**
 * @typedef {"marked" | "old" | "young" | "hole"} Fill
 * @typedef {"tlab" | "candidate" | "evacuated" | "dirty" | "pinned"} Flag
 * @typedef {{name: string} & Record<`${Fill}_percents` | `${Flag}_cells`, number[]>} Space
 * @typedef {{allocated_bytes: number, used_bytes: number, text: string, captions: string[], spaces: Space[]}} Frame
 * @typedef {{allocated_bytes: number, text: string, frame_indices: number[]}} Moment
 */

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
/** The distance between two cells and the side of one, in SVG units. */
const CELL_PITCH = 11;
const CELL_SIDE = 10;
/** A fill of any size is at least this high, so that one object in a cell is visible. */
const MIN_FILL_HEIGHT = 1;
const TIMELINE_WIDTH = 1000;
const TIMELINE_HEIGHT = 100;

/** Each flag's path, from the top left corner of its cell. @type {Record<Flag, string>} */
const FLAG_PATHS = {
  tlab: "h10v10h-10z",
  candidate: "m.8 .8h8.4v8.4h-8.4z",
  evacuated: "m1.5 1.5l7 7m0 -7l-7 7",
  dirty: "m5 0h5v5z",
  pinned: "m5 1.5l3.5 3.5l-3.5 3.5l-3.5 -3.5z",
};

/** Returns the path of each CSS class, in drawing order. @param {Space} space @param {number} columnCount */
function buildPaths(space, columnCount) {
  /** @param {number} index @param {number} offset */
  const moveToCell = (index, offset) =>
    `M${(index % columnCount) * CELL_PITCH} ${Math.floor(index / columnCount) * CELL_PITCH + offset}`;
  /** @type {Record<string, string>} */
  const paths = { free: "", hole: "", young: "", old: "", marked: "" };
  for (const [index, old] of space.old_percents.entries()) {
    const young = space.young_percents[index];
    const hole = space.hole_percents[index];
    // The fills are stacked from the bottom of the cell, by drawing each over the taller ones.
    const tops = {
      free: 100,
      hole: hole && old + young + hole,
      young: young && old + young,
      old,
      marked: space.marked_percents[index],
    };
    for (const [fill, percent] of Object.entries(tops).filter(([, top]) => top > 0)) {
      const height = Math.max(MIN_FILL_HEIGHT, (Math.min(percent, 100) * CELL_SIDE) / 100);
      paths[fill] += `${moveToCell(index, CELL_SIDE)}v${-height}h${CELL_SIDE}v${height}z`;
    }
  }
  for (const [flag, path] of Object.entries(FLAG_PATHS)) {
    const cells = space[/** @type {`${Flag}_cells`} */ (`${flag}_cells`)];
    paths[flag] = cells.map((index) => moveToCell(index, 0) + path).join("");
  }
  return paths;
}

/** @param {Space} space @param {string} caption @param {number} columnCount */
function drawSpace(space, caption, columnCount) {
  const svg = document.createElementNS(SVG_NAMESPACE, "svg");
  const rowCount = Math.ceil(space.old_percents.length / columnCount);
  svg.setAttribute("viewBox", `-1 -1 ${columnCount * CELL_PITCH + 1} ${rowCount * CELL_PITCH + 1}`);
  for (const [className, data] of Object.entries(buildPaths(space, columnCount))) {
    const path = svg.appendChild(document.createElementNS(SVG_NAMESPACE, "path"));
    path.setAttribute("class", className);
    path.setAttribute("d", data);
  }
  const figure = document.createElement("figure");
  const heading = figure.appendChild(document.createElement("figcaption"));
  heading.append(Object.assign(document.createElement("b"), { textContent: space.name }), ` ${caption}`);
  figure.append(svg);
  return figure;
}

/** @param {Element} article @param {Frame} frame */
function drawFrame(article, frame) {
  const columnCount = article.clientWidth < 450 ? 32 : article.clientWidth < 800 ? 64 : 96;
  article.querySelector(".sentence")?.replaceChildren(frame.text);
  const figures = frame.spaces.map((space, index) => drawSpace(space, frame.captions[index], columnCount));
  article.querySelector(".spaces")?.replaceChildren(...figures);
}

/** @param {Element} parent */
const readData = (parent) => JSON.parse(parent.querySelector(":scope > script")?.textContent ?? "");

const section = /** @type {HTMLElement} */ (document.querySelector("#maps"));
const slider = /** @type {HTMLInputElement} */ (section.querySelector("input"));
const timeline = /** @type {SVGElement} */ (section.querySelector(".timeline"));
const articles = [...section.querySelectorAll("article")];
/** @type {Moment[]} */
const moments = readData(section);
/** @type {Frame[][]} */
const framesByRun = articles.map(readData);
const maxAllocatedBytes = Math.max(1, ...moments.map((moment) => moment.allocated_bytes));
const maxUsedBytes = Math.max(1, ...framesByRun.flat().map((frame) => frame.used_bytes));

/** @param {{allocated_bytes: number}} moment */
const getTimelineX = (moment) => (moment.allocated_bytes / maxAllocatedBytes) * TIMELINE_WIDTH;

function drawMoment() {
  const moment = moments[slider.valueAsNumber - 1];
  section.querySelector("output")?.replaceChildren(moment.text);
  timeline.querySelector("line")?.setAttribute("transform", `translate(${getTimelineX(moment)})`);
  for (const [index, article] of articles.entries()) {
    drawFrame(article, framesByRun[index][moment.frame_indices[index]]);
  }
}

/** Selects the moment under the pointer, while its button is down. @param {PointerEvent} event */
function scrubTimeline(event) {
  if (event.buttons === 1) {
    const x = (event.offsetX / timeline.clientWidth) * TIMELINE_WIDTH;
    slider.valueAsNumber = moments.findLastIndex((moment) => getTimelineX(moment) <= x) + 1;
    drawMoment();
  }
}

for (const [index, line] of timeline.querySelectorAll("polyline").entries()) {
  /** @param {Frame} frame */
  const toPoint = (frame) => `${getTimelineX(frame)},${TIMELINE_HEIGHT * (1 - frame.used_bytes / maxUsedBytes)}`;
  line.setAttribute("points", [`0,${TIMELINE_HEIGHT}`, ...framesByRun[index].map(toPoint)].join(" "));
}
slider.addEventListener("input", drawMoment);
timeline.addEventListener("pointerdown", scrubTimeline);
timeline.addEventListener("pointermove", scrubTimeline);
window.addEventListener("resize", drawMoment);
drawMoment();
