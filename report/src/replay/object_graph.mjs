// Draws each run's heap at the step that its slider selects. `graph_section.rs` writes the data, whose types are
// documented in the `replay` module of the collector. Names come from the program, so they are only ever text nodes.

/**
 * @typedef {[number, number]} Point
 * @typedef {{space: string, offset: number}} HeapAddress
 * @typedef {{field_index: number, target: number, is_outdated: boolean}} Edge
 * @typedef {{address: HeapAddress, copy_address: HeapAddress?, generation: string?, color: string?,
 *   reference_count: number?, trial_count: number?, edges: Edge[]}} ObjectState
 * @typedef {{name: string, target: number, kind: string}} Root
 * @typedef {{number: number, objects: number[], is_dirty_for_young: boolean, is_dirty_for_marker: boolean}} Card
 * @typedef {{roots: Root[], cards: Card[], queues: Record<string, ({object: number} | {card: number})[]>,
 *   copy_buffers: {scan_pointer: HeapAddress, free_pointer: HeapAddress}[]}} Lists
 * @typedef {Partial<Lists> & {text: string, subjects: number[], objects: Record<string, ObjectState?>}} Step
 * @typedef {Lists & {text: string, subjects: number[], objects: Map<number, ObjectState>}} Snapshot
 * @typedef {{name: string, caption: string, x: number, y: number, width: number, height: number}} LayoutNode
 * @typedef {{width: number, height: number, nodes: Record<string, LayoutNode>,
 *   routes: Record<string, Record<string, Point[]>>}} Layout
 * @typedef {{type_name: string, size_bytes: number, field_names: string[]?}} ObjectInfo
 * @typedef {{objects: ObjectInfo[], layout: Layout, steps: Step[]}} Run
 */

/** @type {Record<string, string>} */
const QUEUE_NAMES = { work_list: "work list", satb_queue: "SATB queue", mark_stack: "mark stack" };
/** The fields that one arrow names. */
const MAX_EDGE_LABELS = 2;
/** A graph is scaled to fit its container, within these factors. */
const MIN_SCALE = 0.6;
const MAX_SCALE = 1.3;

/** @param {string} tag @param {Record<string, string | number>} attributes @param {(Node | string)[]} children */
function createSvg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @param {string} tag @param {string} className @param {(Node | string)[]} children */
function createHtml(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** Returns the heap after `steps`. @param {Step[]} steps @returns {Snapshot} */
function replaySteps(steps) {
  const lists = { text: "", subjects: [], roots: [], cards: [], queues: {}, copy_buffers: [] };
  const objects = new Map();
  for (const step of steps) {
    Object.assign(lists, step);
    for (const [id, state] of Object.entries(step.objects)) {
      if (state) objects.set(Number(id), state);
      else objects.delete(Number(id));
    }
  }
  return { ...lists, objects };
}

/** Returns the objects that the program can still use. @param {Snapshot} snapshot */
function findLiveObjects(snapshot) {
  const liveIds = new Set(snapshot.roots.filter((root) => root.kind !== "stale").map((root) => root.target));
  for (const id of liveIds) {
    for (const edge of snapshot.objects.get(id)?.edges ?? []) liveIds.add(edge.target);
  }
  return liveIds;
}

/** Returns where the line from the center of `node` to `point` leaves it. @param {LayoutNode} node @param {Point} point */
function findBorderPoint(node, [x, y]) {
  const fraction = Math.min(node.width / 2 / Math.abs(x - node.x), node.height / 2 / Math.abs(y - node.y));
  return /** @type {Point} */ ([node.x + (x - node.x) * fraction, node.y + (y - node.y) * fraction]);
}

/** Returns the points of an arc, for an edge without a route. @param {LayoutNode} source @param {LayoutNode} target */
function computeArc(source, target) {
  const dx = target.x - source.x;
  const dy = target.y - source.y;
  const bulge = 20 / Math.hypot(dx, dy);
  /** @type {Point[]} */
  const middle = source === target
    ? [[source.x - 14, source.y - source.height], [source.x + 14, source.y - source.height]]
    : [[source.x + dx / 2 + dy * bulge, source.y + dy / 2 - dx * bulge]];
  return [findBorderPoint(source, middle[0]), ...middle, findBorderPoint(target, middle[middle.length - 1])];
}

/** @param {Layout} layout @param {string} source @param {number} target @param {string} kind @param {string} label */
function drawArrow(layout, source, target, kind, label) {
  const points = layout.routes[source]?.[target] ?? computeArc(layout.nodes[source], layout.nodes[target]);
  const [endX, endY] = points[points.length - 1];
  // Each inner point is the control point of a curve that ends halfway to the next.
  const curves = points.slice(1, -1).map(([x, y], index) => {
    const [nextX, nextY] = points[index + 2];
    return index + 3 < points.length ? `Q${x} ${y} ${(x + nextX) / 2} ${(y + nextY) / 2}` : `Q${x} ${y} ${endX} ${endY}`;
  });
  const [previousX, previousY] = points[points.length - 2];
  const angle = (Math.atan2(endY - previousY, endX - previousX) * 180) / Math.PI;
  const [labelX, labelY] = points[Math.floor(points.length / 2)];
  return createSvg(
    "g",
    { class: `arrow ${kind}` },
    createSvg("path", { d: `M${points[0].join(" ")}${curves.join("")}` }),
    createSvg("polygon", { points: "0,0 -8,-3.5 -8,3.5", transform: `translate(${endX} ${endY}) rotate(${angle})` }),
    createSvg("text", { x: labelX, y: labelY + 3 }, label),
  );
}

/** @param {LayoutNode} node @param {string} className @param {string} tooltip @param {string[]} badges above and below */
function drawNode({ name, caption, x, y, width, height }, className, tooltip, badges) {
  return createSvg(
    "g",
    { class: className, transform: `translate(${x} ${y})` },
    createSvg("title", {}, tooltip),
    createSvg("rect", { x: -width / 2, y: -height / 2, width, height, rx: name ? 6 : height / 2 }),
    createSvg("text", { class: "object-name", y: -2 }, name),
    createSvg("text", { y: name ? 13 : 4 }, caption),
    ...badges.map((badge, index) => createSvg("text", { class: "badge", y: index ? height / 2 + 11 : -height / 2 - 4 }, badge)),
  );
}

/** @param {Run} run @param {Snapshot} snapshot @param {Set<number>} liveIds */
function drawGraph({ objects, layout }, snapshot, liveIds) {
  const arrows = snapshot.roots.map((root) => drawArrow(layout, `root ${root.name}`, root.target, root.kind, ""));
  const rootNames = new Set(snapshot.roots.map((root) => root.name));
  const nodes = [...rootNames].map((name) => drawNode(layout.nodes[`root ${name}`], "root", name, []));
  for (const [id, state] of snapshot.objects) {
    const info = objects[id];
    for (const [target, edges] of Map.groupBy(state.edges, (edge) => edge.target)) {
      const names = edges.map((edge) => info.field_names?.[edge.field_index] ?? `[${edge.field_index}]`);
      const label = names.slice(0, MAX_EDGE_LABELS).join(", ") + (names.length > MAX_EDGE_LABELS ? ", …" : "");
      const kind = edges.some((edge) => edge.is_outdated) ? "outdated" : "field";
      arrows.push(drawArrow(layout, String(id), target, kind, label));
    }
    const classes = ["object", state.color, !liveIds.has(id) && "garbage", snapshot.subjects.includes(id) && "subject"];
    const trialCount = state.trial_count === null ? "" : `trial ${state.trial_count}`;
    const badge = state.reference_count === null ? state.generation : `count ${state.reference_count}`;
    const tooltip = `${info.type_name}, ${info.size_bytes} bytes at offset ${state.address.offset} of ${state.address.space}`;
    nodes.push(drawNode(layout.nodes[id], classes.filter(Boolean).join(" "), tooltip, [badge ?? "", trialCount]));
  }
  return [...arrows, ...nodes];
}

/** Returns a row for each space, queue and kind of card. @param {Run} run @param {Snapshot} snapshot @param {Set<number>} liveIds */
function listRows({ layout }, snapshot, liveIds) {
  /** @param {number} id @param {string?} className */
  const createChip = (id, className = snapshot.objects.get(id)?.color ?? null) =>
    createHtml("b", `chip ${className ?? ""} ${liveIds.has(id) ? "" : "garbage"}`, layout.nodes[id].name);
  // A pointer precedes the object at its address.
  const contents = snapshot.copy_buffers.flatMap(({ scan_pointer, free_pointer }) => [
    { ...scan_pointer, element: createHtml("i", "pointer", "scan") },
    { ...free_pointer, element: createHtml("i", "pointer", "free") },
  ]);
  for (const [id, { address, copy_address }] of snapshot.objects) {
    contents.push({ ...(copy_address ?? address), element: createChip(id) });
    if (copy_address) contents.push({ ...address, element: createChip(id, "forwarded") });
  }
  contents.sort((first, second) => first.space.localeCompare(second.space) || first.offset - second.offset);
  /** @type {Map<string, HTMLElement[]>} */
  const rows = new Map();
  for (const [space, items] of Map.groupBy(contents, (item) => item.space)) {
    rows.set(space, items.map((item) => item.element));
  }
  for (const [kind, items] of Object.entries(snapshot.queues)) {
    const chips = items.map((item) => ("card" in item ? createHtml("b", "chip card", `card ${item.card}`) : createChip(item.object)));
    rows.set(QUEUE_NAMES[kind], chips);
  }
  const cardChips = snapshot.cards.map((card) => {
    const isDirty = card.is_dirty_for_young || card.is_dirty_for_marker;
    const chip = createHtml("b", `chip card ${isDirty ? "dirty" : ""}`, `${card.number}${isDirty ? " dirty" : ""}`);
    chip.title = `holds fields of ${card.objects.map((id) => layout.nodes[id].name).join(", ")}`;
    return chip;
  });
  if (cardChips.length > 0) rows.set("cards", cardChips);
  return [...rows].flatMap(([name, chips]) => [createHtml("dt", "", name), createHtml("dd", "", ...chips)]);
}

for (const article of document.querySelectorAll("article.steps")) {
  /** @type {Run} */
  const run = JSON.parse(article.querySelector("script")?.textContent ?? "");
  const slider = /** @type {HTMLInputElement} */ (article.querySelector("input"));
  const svg = /** @type {SVGElement} */ (article.querySelector("svg"));
  const { width, height } = run.layout;
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  svg.style.width = `clamp(${MIN_SCALE * width}px, 100%, ${MAX_SCALE * width}px)`;
  const drawStep = () => {
    const snapshot = replaySteps(run.steps.slice(0, slider.valueAsNumber));
    const liveIds = findLiveObjects(snapshot);
    article.querySelector("output")?.replaceChildren(`step ${slider.value} of ${slider.max}`);
    article.querySelector(".sentence")?.replaceChildren(snapshot.text);
    svg.replaceChildren(...drawGraph(run, snapshot, liveIds));
    article.querySelector(".rows")?.replaceChildren(...listRows(run, snapshot, liveIds));
    const subject = run.layout.nodes[snapshot.subjects[0]];
    const viewport = /** @type {HTMLElement} */ (svg.parentElement);
    const scale = svg.clientWidth / width;
    if (subject) viewport.scrollTo(subject.x * scale - viewport.clientWidth / 2, subject.y * scale - viewport.clientHeight / 2);
  };
  slider.addEventListener("input", drawStep);
  drawStep();
}
