// A node's graph: boxes over an SVG of edges. It flows to the right if that fits, and otherwise down.

import { fill, h, svg } from "../lib/dom.js";
import { toneOf } from "../lib/widgets.js";
import { layOut } from "./layout.js";

const PADDING = 12;
const TITLE = 34;
const NEEDS_ATTENTION = '.step:not(.group):is([data-tone="busy"], [data-tone="wait"], [data-tone="bad"])';

const widthOf = (text, min, max) => Math.min(Math.max(text.length * 7.5 + min / 2, min), max);

/**
 * An element with `showStatuses(checkpoints)`. Given the Set `breakpoints`, its steps are buttons that change the Set
 * and call `onToggle`. A step is named "graph/step", as in a breakpoint.
 */
export function graphView(outline, { breakpoints, onToggle } = {}) {
  const element = h(".graph", { role: "group", "aria-label": `The graph of ${outline.name}`, tabindex: 0 });
  let steps = [];
  let statuses = new Map();
  let width;
  let scrolledTo;

  function step(node, graph) {
    const key = `${graph}/${node.id}`;
    const isSet = () => breakpoints.has(key) || breakpoints.has(node.id);
    const toggle = () => {
      if (isSet()) (breakpoints.delete(key), breakpoints.delete(node.id));
      else breakpoints.add(key);
      render();
      onToggle?.();
    };
    const text = [h("span.clipped", node.label), !node.graph && isNamed(node) && h("span.hint.clipped", node.agent)];
    const canBreak = breakpoints && node.breakable;
    const face = canBreak
      ? h("button.face", { onclick: toggle, "aria-label": `Break before ${node.label}` }, text)
      : h(".face", text);
    const box = h(node.graph ? ".step.group" : ".step", { "data-step": key }, face);
    steps.push({ key, box, face, label: node.label, isSet: canBreak && isSet });
    return box;
  }

  function render() {
    for (const { key, box, face, label, isSet } of steps) {
      box.dataset.tone = toneOf(statuses.get(key));
      box.title = statuses.has(key) ? `${label}: ${statuses.get(key)}` : label;
      if (isSet) face.ariaPressed = isSet();
    }
    scrollToActiveStep();
  }

  /** Scroll the graph, and not the page, when another step starts, waits or fails. */
  function scrollToActiveStep() {
    const box = element.querySelector(NEEDS_ATTENTION);
    if (!box || box === scrolledTo) return;
    scrolledTo = box;
    const [step, frame] = [box.getBoundingClientRect(), element.getBoundingClientRect()];
    element.scrollTop += step.top - frame.top - (frame.height - step.height) / 2;
  }

  new ResizeObserver(([{ contentRect }]) => {
    if (!contentRect.width || contentRect.width === width) return;
    width = contentRect.width;
    const draw = (isWide) => ((steps = []), drawGraph(outline, outline.name, isWide, step));
    const wide = draw(true);
    // In a later frame, since it changes the size that is being observed.
    const { canvas } = wide.width <= width ? wide : draw(false);
    requestAnimationFrame(() => (fill(element, canvas), render()));
  }).observe(element);

  element.showStatuses = (checkpoints) => {
    statuses = new Map(checkpoints.map(({ graph, step, status }) => [`${graph}/${step}`, status]));
    render();
  };
  return element;
}

const isNamed = (node) => node.agent && node.agent !== node.label;

function drawGraph({ nodes, edges }, graph, isWide, step) {
  const flow = (width, height) => (isWide ? { length: width, breadth: height } : { length: height, breadth: width });
  const point = (along, across) => (isWide ? [along, across] : [across, along]);
  const placed = (element, { along, across, length, breadth }) => {
    const [[left, top], [width, height]] = [point(along - length / 2, across - breadth / 2), point(length, breadth)];
    Object.assign(element.style, { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${height}px` });
    return element;
  };

  const boxes = nodes.map((node) => {
    if (node.kind !== "step") return { id: node.id, element: h(".terminal", { title: node.label }), ...flow(12, 12) };
    const element = step(node, graph);
    const width = widthOf([node.label, node.agent ?? ""].sort((a, b) => b.length - a.length)[0], 96, 200);
    if (!node.graph) return { id: node.id, element, ...flow(width, 48) };
    const inner = drawGraph(node.graph, node.agent, isWide, step);
    element.append(inner.canvas);
    return {
      id: node.id,
      element,
      ...flow(Math.max(inner.width + 2 * PADDING, width), inner.height + TITLE + PADDING),
    };
  });
  const lines = edges.map((edge) => ({
    ...edge,
    ...(edge.label ? flow(widthOf(edge.label, 24, 160), 20) : flow(4, 4)),
  }));
  const extent = layOut(boxes, lines);
  const [width, height] = point(extent.length, extent.breadth);
  const canvas = h(
    ".canvas",
    { style: { width: `${width}px`, height: `${height}px` } },
    svg(
      "svg",
      { width, height, "aria-hidden": "true" },
      lines.map((line) => arrow(line, point)),
    ),
    lines.map(({ label, bends }) => label && placed(h(".edge-label.clipped", { title: label }, label), bends[0])),
    boxes.map((box) => placed(box.element, box)),
  );
  return { canvas, width, height };
}

function arrow({ first, last, bends, isBack, label, conditional }, point) {
  // Offset each edge towards its own side of the box, so that a back edge does not hide another.
  const side = (box, bend) =>
    box.across + Math.max(-1, Math.min(1, (bend.across - box.across) / 30)) * (box.breadth / 6);
  const [start, end] = [first.along + first.length / 2, last.along - last.length / 2];
  const isDirect = bends.length === 1 && !label;
  const passing = (isDirect ? [] : bends).flatMap(({ along, across, rankLength }) => [
    [along - rankLength / 2, across],
    [along + rankLength / 2, across],
  ]);
  const points =
    first === last
      ? [
          [start, side(first, bends[0]) - 5],
          [bends[0].along, bends[0].across],
          [start, side(first, bends[0]) + 5],
        ]
      : [[start, side(first, bends[0])], ...passing, [end, side(last, bends.at(-1))]];
  if (isBack) points.reverse();
  const curves = points.slice(1).map(([along, across], index) => {
    const middle = (points[index][0] + along) / 2;
    return `C${point(middle, points[index][1])} ${point(middle, across)} ${point(along, across)}`;
  });
  const [along, across] = points.at(-1);
  const behind = along + (isBack ? 6 : -6);
  return [
    svg(conditional ? "path.edge.conditional" : "path.edge", { d: `M${point(...points[0])} ${curves.join(" ")}` }),
    svg("path.tip", { d: `M${point(along, across)} L${point(behind, across - 3.5)} L${point(behind, across + 3.5)}z` }),
  ];
}
