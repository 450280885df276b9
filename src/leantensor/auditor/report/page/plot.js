// The nodes, and the plot of their errors. Text from the model is only ever set as textContent.
"use strict";

const byId = (id) => document.getElementById(id);
// Exporters write the module a.b as /a/b.
const searchable = (text) => text.toLowerCase().replaceAll("/", ".");
const nodes = JSON.parse(byId("rows").textContent).map((row, position) => {
  const [name, operator, status, shapes, reason, rank, original, module, ...numbers] = row;
  const [local, accumulated, score, impact, loss, mark] = numbers.map((x) => (x === null ? x : Number(x)));
  const text = searchable(`${name} ${original} ${module} ${operator} ${reason}`);
  return { position, name, operator, status, shapes, reason, rank, original, local, accumulated, score, impact, loss, mark, text };
});

// One name for each figure, in the readout and in the table.
const FIGURES = { local: "local error", accumulated: "accumulated error", loss: "conversion loss", impact: "impact", score: "error ÷ allowed" };

function formatNumber(value) {
  if (value === null) return "–";
  if (value === Infinity) return "inf";
  const [digits, exponent] = value.toExponential(1).split("e").map(Number);
  return exponent >= -3 && exponent < 3 ? String(Number(value.toPrecision(2))) : `${digits}e${exponent}`;
}

const formatFigure = (key, value) => (key === "impact" && value !== null ? `${Math.round(100 * value)}%` : formatNumber(value));

function append(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function startPlot(openNode) {
  const plot = byId("plot");
  // Zero and infinity have no logarithm, so each gets a band outside the scale.
  const INFINITE = 20, TOP = 42, BOTTOM = 172, ZERO = 196, UNCHECKED = 218, MOST_RANKS = 9;
  const unchecked = nodes.filter((node) => node.status === "unchecked");
  const [LEFT, FOOT] = unchecked.length ? [70, UNCHECKED] : [56, ZERO];
  const errors = nodes.flatMap((node) => [node.local, node.accumulated, node.loss, node.mark]);
  const logs = errors.filter((error) => error > 0 && error < Infinity).map(Math.log10);
  const most = logs.reduce((a, b) => Math.max(a, b), logs[0] ?? 0);
  const least = logs.reduce((a, b) => Math.min(a, b), most);
  // A few extreme errors must not squeeze the rest, so they sit on the scale's ends.
  const clamp = (value, lowest, highest) => Math.min(Math.max(value, lowest), highest);
  const high = clamp(Math.ceil(most), -14, 2);
  const span = high - clamp(Math.floor(least), Math.min(-9, high - 3), high - 2);
  const stride = Math.ceil(span / 6), low = high - stride * Math.ceil(span / stride);
  const heightOfLog = (log) => BOTTOM - ((clamp(log, low, high) - low) / (high - low)) * (BOTTOM - TOP);
  const y = (error) => (error === Infinity ? INFINITE : error ? heightOfLog(Math.log10(error)) : ZERO);
  const x = (node) => LEFT + 8 + ((node.position + 0.5) / nodes.length) * (width - LEFT - 16);
  let width, cursor, pointed, targets;

  function add(tag, attributes, text = "") {
    const element = document.createElementNS(plot.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return plot.appendChild(element);
  }

  function drawAxes() {
    const tick = (height, label) => add("text", { class: "tick", x: LEFT - 6, y: height + 4 }, label);
    for (const [height, label] of [[INFINITE, "inf"], [ZERO, "0"], [UNCHECKED, "unchecked"]]) {
      if (height > FOOT) continue;
      add("rect", { class: "band", x: LEFT, y: height - 9, width: width - LEFT, height: 18, rx: 4 });
      tick(height, label);
    }
    for (let log = high; log >= low; log -= stride) {
      add("path", { class: "grid", d: `M${LEFT} ${heightOfLog(log)}H${width}` });
      const beyond = log === low && least < low ? "≤" : log === high && most > high ? "≥" : "";
      tick(heightOfLog(log), beyond + formatNumber(10 ** log));
    }
    const rough = Math.max(1, nodes.length / (width / 90));
    const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
    for (let count = step; count <= nodes.length; count += step) {
      add("text", { x: Math.min(x(nodes[count - 1]), width - 16), y: FOOT + 26 }, count);
    }
  }

  // One path for each series, since thousands of elements would be slow.
  function draw() {
    width = Math.max(plot.clientWidth, 200);
    plot.setAttribute("height", FOOT + 34);
    plot.replaceChildren();
    targets = [];
    drawAxes();
    const point = (node, key) => `${x(node).toFixed(1)} ${y(node[key]).toFixed(1)}`;
    // `reach` settles whose click it is where dots overlap: the larger one, which is on top.
    function addDots(name, some, height, size, reach) {
      const dots = some.map((node) => ({ node, left: x(node), top: height(node), reach }));
      const d = dots.map(({ left, top }) => `M${left.toFixed(1)} ${top.toFixed(1)}h0`).join("");
      add("path", { class: name, d, "stroke-width": size });
      targets = targets.concat(dots);
    }
    const measured = (key) => nodes.filter((node) => node[key] !== null);
    // Shapes and masks stay exact, and would drag the line to zero all along the graph.
    const start = nodes.findIndex((node) => node.accumulated);
    const course = measured("accumulated").filter((node) => node.accumulated || start < 0 || node.position < start);
    const line = course.map((node, n) => `${n ? "L" : "M"}${point(node, "accumulated")}h0`);
    const blamed = nodes.filter((node) => node.rank);
    add("path", { class: "accumulated", d: line.join("") });
    const size = nodes.length > width / 2 ? 2.5 : 5;
    targets = course.map((node) => ({ node, left: x(node), top: y(node.accumulated), reach: -1 }));
    addDots("local", measured("local"), (node) => y(node.local), size, 0);
    addDots("unchecked", unchecked, () => UNCHECKED, 7, 2);
    addDots("loss", measured("loss"), (node) => y(node.loss), size + 2, 2);
    addDots("blamed", blamed, (node) => y(node.mark), 10, 5);
    const labelled = [];
    const collides = (a, b) => Math.abs(x(a) - x(b)) < 10 && Math.abs(y(a.mark) - y(b.mark)) < 16;
    for (let rank = 1; rank <= MOST_RANKS; rank++) {
      const node = blamed.find((each) => each.rank === rank);
      if (!node || labelled.some((other) => collides(node, other))) continue;
      labelled.push(node);
      add("text", { class: "rank", x: x(node), y: y(node.mark) - 9 }, rank);
    }
    cursor = add("path", { class: "cursor" });
  }

  function pointAt(node) {
    pointed = node;
    cursor.setAttribute("d", `M${x(node)} ${INFINITE - 9}V${FOOT + 9}`);
    const keys = ["local", "accumulated", "loss", "impact"].filter((key) => node[key] !== null);
    const figures = keys.map((key) => `${FIGURES[key]} ${formatFigure(key, node[key])}`);
    if (node.status === "unchecked") figures.unshift("unchecked");
    if (node.rank) figures.unshift(`culprit ${node.rank}` + (node.mark === node.local ? "" : `, error ${formatNumber(node.mark)}`));
    byId("readout").replaceChildren();
    append(byId("readout"), "span", `${node.position + 1}. ${node.name} (${node.operator}) `, "who");
    append(byId("readout"), "span", figures.join(" · "), "figures");
  }

  function nearest(event) {
    const box = plot.getBoundingClientRect();
    const [left, top] = [event.clientX - box.left, event.clientY - box.top];
    const distance = (dot) => Math.hypot(dot.left - left, dot.top - top) - dot.reach;
    const dot = targets.reduce((best, each) => (distance(each) < distance(best) ? each : best), targets[0]);
    if (dot && distance(dot) < 12) return dot.node;
    return nodes.reduce((best, node) => (Math.abs(x(node) - left) < Math.abs(x(best) - left) ? node : best));
  }

  draw();
  addEventListener("resize", draw);
  if (!nodes.length) return;
  plot.addEventListener("pointermove", (event) => pointAt(nearest(event)));
  plot.addEventListener("click", (event) => openNode(nearest(event)));
  plot.addEventListener("keydown", (event) => {
    const at = pointed?.position ?? -1;
    const target = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: nodes.length - 1 }[event.key];
    if (event.key === "Enter" && pointed) openNode(pointed);
    else if (nodes[target]) pointAt(nodes[target]);
    else return;
    event.preventDefault();
  });
}
