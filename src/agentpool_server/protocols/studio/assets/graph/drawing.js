// A node's graph: boxes over an SVG of edges. It flows to the right if that fits, and otherwise down.

import { html, useLayoutEffect, useMemo, useRef, useState } from "../lib/preact.js";
import { IconButton, toneOf } from "../lib/widgets.js";
import { layOut, pathOf } from "./layout.js";
import { stepStates } from "./visits.js";

const ZOOM = { min: 0.1, max: 2.5, factor: 1.25 };
const MARGIN = 44;
const NEEDS_ATTENTION = '.step:not(.group):is([data-tone="busy"], [data-tone="wait"], [data-tone="bad"])';

/** With `breakpoints`, a list, its steps are buttons that call `onBreakpoints` with the changed list. */
export function GraphView({ outline, name, checkpoints = [], breakpoints, onBreakpoints }) {
  const frame = useRef(null);
  const [room, setRoom] = useState(0);
  const [scale, setScale] = useState(1);
  const shape = JSON.stringify(outline);
  const [wide, tall] = useMemo(() => ["LR", "TB"].map((direction) => layOut(outline, name, direction)), [shape, name]);
  const placed = wide.width <= room ? wide : tall;
  const states = stepStates(checkpoints);

  useLayoutEffect(() => {
    const measure = () => setRoom(frame.current.offsetWidth - MARGIN);
    measure();
    addEventListener("resize", measure);
    return () => removeEventListener("resize", measure);
  }, []);

  // Scroll the graph, and not the page, when another step starts, waits or fails.
  const scrolledTo = useMemo(() => ({ box: null }), [placed]);
  useLayoutEffect(() => {
    const box = frame.current.querySelector(NEEDS_ATTENTION);
    if (!box || box === scrolledTo.box) return;
    scrolledTo.box = box;
    const [step, view] = [box.getBoundingClientRect(), frame.current.getBoundingClientRect()];
    frame.current.scrollBy(step.x - view.x - (view.width - step.width) / 2, step.y - view.y - (view.height - step.height) / 2);
  });

  const zoomBy = (factor) => setScale((scale) => Math.min(Math.max(scale * factor, ZOOM.min), ZOOM.max));
  function fit() {
    const height = parseFloat(getComputedStyle(frame.current).maxHeight) - MARGIN - 4;
    setScale(Math.max(Math.min(room / placed.width, height / placed.height, 1), ZOOM.min));
  }
  const onWheel = (event) => event.ctrlKey && (event.preventDefault(), zoomBy(Math.exp(-event.deltaY / 300)));
  const onPointerMove = ({ pointerType, buttons, movementX, movementY }) =>
    pointerType === "mouse" && buttons === 1 && frame.current.scrollBy(-movementX, -movementY);

  return html`<div class="graph-frame">
    <div ref=${frame} class="graph" role="group" aria-label="The graph of ${name}" tabindex="0" onWheel=${onWheel}
      onPointerMove=${onPointerMove}>
      ${room > 0 &&
      html`<div style=${{ zoom: scale }}><${Canvas} placed=${placed} marks=${{ states, breakpoints, onBreakpoints }} /></div>`}
    </div>
    ${placed.boxes.length > 3 &&
    html`<div class="zoom">
      <${IconButton} icon="minus" label="Zoom out" onClick=${() => zoomBy(1 / ZOOM.factor)} />
      <${IconButton} icon="plus" label="Zoom in" onClick=${() => zoomBy(ZOOM.factor)} />
      <${IconButton} icon="fit" label="Fit the graph" onClick=${fit} />
    </div>`}
  </div>`;
}

const boxStyle = ({ x, y, width, height }) =>
  `left: ${x - width / 2}px; top: ${y - height / 2}px; width: ${width}px; height: ${height}px`;

function Canvas({ placed: { name, width, height, boxes, lines }, marks }) {
  const label = (line) =>
    html`<div class="edge-label clipped" title=${line.edge.label} style=${boxStyle(line)}>${line.edge.label}</div>`;
  const box = (box) =>
    box.node.kind === "step"
      ? html`<${Step} box=${box} graph=${name} marks=${marks} />`
      : html`<div class="terminal" title=${box.node.label} style=${boxStyle(box)} />`;
  return html`<div class="canvas" style="width: ${width}px; height: ${height}px">
    <svg width=${width} height=${height} aria-hidden="true">${lines.map(arrow)}</svg>
    ${lines.filter(({ edge }) => edge.label).map(label)}${boxes.map(box)}
  </div>`;
}

function arrow({ edge, points }) {
  const [before, { x, y }] = points.slice(-2);
  const degrees = (Math.atan2(y - before.y, x - before.x) * 180) / Math.PI;
  return html`<path class=${edge.conditional ? "edge conditional" : "edge"} d=${pathOf(points)} />
    <path class="tip" d="M0,0 L-6,-3.5 L-6,3.5z" transform="translate(${x} ${y}) rotate(${degrees})" />`;
}

function Step({ box, graph, marks }) {
  const { states, breakpoints, onBreakpoints } = marks;
  const { id, label, agent, breakable } = box.node;
  const key = `${graph}/${id}`;
  const { status, note } = states.get(key) ?? {};
  const others = breakpoints?.filter((name) => name !== key && name !== id);
  const isSet = others?.length < breakpoints?.length;
  const hint = note || (!box.inner && agent !== label && agent);
  const text = html`<span class="clipped">${label}</span>${hint && html`<span class="hint clipped">${hint}</span>`}`;
  return html`<div class=${box.inner ? "step group" : "step"} data-step=${key} data-status=${status}
    data-tone=${toneOf(status)} title=${status ? `${label}: ${note || status}` : label} style=${boxStyle(box)}>
    ${breakpoints && breakable
      ? html`<button type="button" class="face" aria-pressed=${isSet}
          onClick=${() => onBreakpoints(isSet ? others : [...others, key])}><span class="spoken">Break before </span>${text}</button>`
      : html`<div class="face">${text}</div>`}
    ${box.inner && html`<${Canvas} placed=${box.inner} marks=${marks} />`}
  </div>`;
}
