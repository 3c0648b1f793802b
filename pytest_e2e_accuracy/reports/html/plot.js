// Every key's error, in model order, against eager's and the limit. Shape tells the series apart.

const PLOT = { height: 270, left: 52, right: 10, top: 20, bottom: 22, lane: 18, reach: 12 };

const MARKS = {
  circle: (x, y, r) => `M${x - r},${y}a${r},${r} 0 1,0 ${2 * r},0a${r},${r} 0 1,0 ${-2 * r},0`,
  cross: (x, y, r) => `M${x - r},${y - r}l${2 * r},${2 * r}m0,${-2 * r}l${-2 * r},${2 * r}`,
  diamond: (x, y, r) => `M${x},${y - r}l${r},${r}l${-r},${r}l${-r},${-r}z`,
};

// Figures arrive as text. One that is not finite reads as NaN, and shares the lane of infinity.
const toNumber = (text) => (text === null ? null : Number(text));
// A failure with no figure, such as a missing gradient, is off the scale.
const plottedError = (key) => toNumber(key.error) ?? (key.verdict === "fail" ? Infinity : null);
const errorWhen = (verdict) => (key) => (key.verdict === verdict ? plottedError(key) : null);

const seriesOf = ({ judged, yardstick }) => [
  {
    name: "eager",
    label: yardstick,
    mark: "circle",
    size: 1.25,
    value: (key) => toNumber(key.eager),
  },
  { name: "pass", label: judged, mark: "circle", size: 0.8, value: errorWhen("pass") },
  {
    name: "unchecked",
    label: "unchecked",
    mark: "diamond",
    size: 1.6,
    value: errorWhen("unchecked"),
  },
  { name: "fail", label: `${judged}, failing`, mark: "cross", size: 1.3, value: errorWhen("fail") },
];

function errorScale(keys) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of keys.flatMap((key) => [key.error, key.eager, key.allowed].map(toNumber))) {
    if (value > 0 && Number.isFinite(value)) {
      low = Math.min(low, Math.floor(Math.log10(value)));
      high = Math.max(high, Math.floor(Math.log10(value)) + 1);
    }
  }
  if (low > high) [low, high] = [-1, 0];
  const top = PLOT.top + PLOT.lane;
  const bottom = PLOT.height - PLOT.bottom - PLOT.lane;
  // Zero and infinity have no place on a log scale, so each gets a lane of its own.
  const y = (value) => {
    if (!Number.isFinite(value)) return top - PLOT.lane + 4;
    if (value <= 0) return bottom + PLOT.lane - 4;
    return bottom - ((Math.log10(value) - low) / (high - low)) * (bottom - top);
  };
  const ticks = [
    ["0", y(0)],
    ["inf", y(Infinity)],
  ];
  for (let power = low; power <= high; power += Math.ceil((high - low) / 8)) {
    ticks.push([`1e${power}`, y(10 ** power)]);
  }
  return { y, ticks };
}

// Labels each stretch of outputs, gradients or buffers that is wide enough for its label.
function kindLabels(keys, edge) {
  const starts = [...keys.keys()].filter((at) => keys[at].kind !== keys[at - 1]?.kind);
  return starts.flatMap((start, number) => {
    const width = edge(starts[number + 1] ?? keys.length) - edge(start);
    const label = `${keys[start].kind.replace("_", " ")}s`;
    const d = `M${edge(start)},2V${PLOT.height - PLOT.bottom}`;
    const text = svg("text", { x: edge(start) + 4, y: 12 }, label);
    return [svg("path", { class: "grid", d }), width > 6 * label.length + 4 && text];
  });
}

function limitShapes(keys, edge, y) {
  const steps = keys.flatMap((key, at) =>
    key.allowed === null ? [] : [[at, y(toNumber(key.allowed))]],
  );
  const line = steps.map(([at, height], number) => {
    const joined = steps[number - 1]?.[0] === at - 1;
    return `${joined ? "L" : "M"}${edge(at)},${height}H${edge(at + 1)}`;
  });
  const area = steps.map(
    ([at, height]) => `M${edge(at)},${height}H${edge(at + 1)}V${PLOT.top}H${edge(at)}z`,
  );
  return [
    svg("path", { class: "too-far", d: area.join("") }),
    svg("path", { class: "limit", d: line.join("") }),
  ];
}

function plotLegend(series) {
  const sample = (name, d) =>
    svg("svg", { width: 18, height: 12 }, svg("path", { class: name, d }));
  return html(
    "p",
    { class: "legend" },
    series.map((one) =>
      html("span", {}, sample(one.name, MARKS[one.mark](9, 6, 3.4 * one.size)), one.label),
    ),
    html("span", {}, sample("limit", "M0,6H18"), "limit"),
    html("span", { class: "quiet" }, "error relative to float64"),
  );
}

// The picture at one width, and where its keys are.
function layOutPlot(keys, series, width) {
  const { y, ticks } = errorScale(keys);
  const step = (width - PLOT.left - PLOT.right) / keys.length;
  const edge = (at) => PLOT.left + at * step;
  const radius = clamp(step / 2.4, 1.3, 3.4);
  const marks = series.map(({ name, mark, size, value }) => {
    // One failing key among thousands must still catch the eye.
    const r = size * (name === "fail" ? Math.max(radius, 2.6) : radius);
    const d = keys.map((key, at) =>
      value(key) === null ? "" : MARKS[mark](edge(at + 0.5), y(value(key)), r),
    );
    return svg("path", { class: name, d: d.join("") });
  });
  const caption = { x: (width + PLOT.left) / 2, y: PLOT.height - 5, "text-anchor": "middle" };
  const backdrop = [
    ...ticks.flatMap(([text, height]) => [
      svg("path", { class: "grid", d: `M${PLOT.left},${height}H${width - PLOT.right}` }),
      svg("text", { x: PLOT.left - 6, y: height + 4, "text-anchor": "end" }, text),
    ]),
    ...kindLabels(keys, edge),
    ...limitShapes(keys, edge, y),
    svg("text", caption, "keys, in model order"),
  ];
  // A finger covers many keys, so it takes the nearest mark within reach, or else its column.
  const keyAt = (left, top) => {
    let [found, nearest] = [Math.floor((left - PLOT.left) / step), PLOT.reach];
    for (const key of keys) {
      const error = plottedError(key);
      const distance = Math.hypot(edge(key.at + 0.5) - left, y(error) - top);
      if (error !== null && distance < nearest) [found, nearest] = [key.at, distance];
    }
    return found;
  };
  return { backdrop, marks, edge, keyAt };
}

function keyReadout(key, runs) {
  const figures = [
    `${runs.judged} ${figure(key.error)}`,
    `${runs.yardstick} ${figure(key.eager)}`,
    `limit ${figure(key.allowed)}`,
  ].join(", ");
  return [html("b", {}, breakable(key.name)), html("br"), `${key.verdict}: ${figures}`];
}

function plotKeys(keys, runs) {
  const series = seriesOf(runs).filter((one) => keys.some((key) => one.value(key) !== null));
  const cursor = svg("path", { class: "cursor" });
  const readout = html("p", { class: "readout" });
  let current = keys.reduce((worst, key) => (key.rank < worst.rank ? key : worst)).at;
  let layout;
  const point = (at) => {
    current = clamp(at, 0, keys.length - 1);
    const left = layout.edge(current + 0.5);
    cursor.setAttribute("d", `M${left},${PLOT.top}V${PLOT.height - PLOT.bottom}`);
    replaceContent(readout, keyReadout(keys[current], runs));
  };
  const pick = (event) => {
    const box = picture.getBoundingClientRect();
    point(layout.keyAt(event.clientX - box.left, event.clientY - box.top));
  };
  const keydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    point(current + step);
  };
  const picture = svg("svg", {
    class: "plot",
    height: PLOT.height,
    role: "img",
    "aria-label": `The errors of ${count(keys.length, "key")}, which the table below also gives`,
    tabindex: 0,
    pointerdown: pick,
    pointermove: pick,
    keydown,
  });
  const draw = (width) => {
    layout = layOutPlot(keys, series, width);
    picture.setAttribute("viewBox", `0 0 ${width} ${PLOT.height}`);
    replaceContent(picture, layout.backdrop, cursor, layout.marks);
    point(current);
  };
  // Its true width is known once it is on the page, and before it is painted.
  draw(byId("detail").clientWidth);
  const observer = new ResizeObserver(([{ contentRect }]) =>
    picture.isConnected ? draw(contentRect.width) : observer.disconnect(),
  );
  observer.observe(picture);
  return { node: html("figure", {}, plotLegend(series), picture, readout), point };
}
