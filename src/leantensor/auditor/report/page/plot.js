// The nodes, and the plot of their errors. Text from the model is only ever set as textContent.
"use strict";

const byId = (id) => document.getElementById(id);
const nodes = JSON.parse(byId("rows").textContent).map((row, position) => {
  const [name, operator, status, shapes, reason, rank, ...numbers] = row;
  const [local, accumulated, score, impact, loss, mark] = numbers.map((x) => (x === null ? x : Number(x)));
  const text = `${name} ${operator} ${reason}`.toLowerCase();
  return { position, name, operator, status, shapes, reason, rank, local, accumulated, score, impact, loss, mark, text };
});

function formatNumber(value) {
  if (value === null) return "–";
  if (value === Infinity) return "∞";
  const isPlain = value === 0 || (value >= 0.01 && value < 1000);
  return isPlain ? String(Number(value.toPrecision(2))) : value.toExponential(1);
}

function startPlot(openNode) {
  const plot = byId("plot");
  // Zero and infinity have no logarithm, so each gets a band outside the scale.
  const LEFT = 46, INFINITE = 20, TOP = 42, BOTTOM = 172, ZERO = 196, MOST_RANKS = 9;
  const errors = nodes.flatMap((node) => [node.local, node.accumulated, node.loss, node.mark]);
  const logs = errors.filter((error) => error > 0 && error < Infinity).map(Math.log10);
  const high = Math.ceil(logs.reduce((a, b) => Math.max(a, b), logs[0] ?? 0));
  const low = Math.floor(logs.reduce((a, b) => Math.min(a, b), high - 2));
  const heightOfLog = (log) => BOTTOM - ((log - low) / (high - low)) * (BOTTOM - TOP);
  const y = (error) => (error === Infinity ? INFINITE : error ? heightOfLog(Math.log10(error)) : ZERO);
  const x = (node) => LEFT + 8 + ((node.position + 0.5) / nodes.length) * (width - LEFT - 16);
  let width, cursor, pointed;

  function add(tag, attributes, text = "") {
    const element = document.createElementNS(plot.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return plot.appendChild(element);
  }

  function drawAxes() {
    const tick = (height, label) => add("text", { class: "tick", x: LEFT - 6, y: height + 4 }, label);
    for (const [height, label] of [[INFINITE, "∞"], [ZERO, "0"]]) {
      add("rect", { class: "band", x: LEFT, y: height - 9, width: width - LEFT, height: 18, rx: 4 });
      tick(height, label);
    }
    for (let log = high; log >= low; log -= Math.ceil((high - low) / 6)) {
      add("path", { class: "grid", d: `M${LEFT} ${heightOfLog(log)}H${width}` });
      tick(heightOfLog(log), log ? `1e${log}` : "1");
    }
    const rough = Math.max(1, nodes.length / (width / 90));
    const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
    for (let count = step; count <= nodes.length; count += step) {
      add("text", { x: Math.min(x(nodes[count - 1]), width - 16), y: ZERO + 26 }, count);
    }
  }

  // One path for each series, since thousands of elements would be slow.
  function draw() {
    width = Math.max(plot.clientWidth, 200);
    plot.replaceChildren();
    drawAxes();
    const point = (node, key) => `${x(node).toFixed(1)} ${y(node[key]).toFixed(1)}`;
    const dots = (some, key) => some.map((node) => `M${point(node, key)}h0`).join("");
    const measured = (key) => nodes.filter((node) => node[key] !== null);
    const line = measured("accumulated").map((node, n) => `${n ? "L" : "M"}${point(node, "accumulated")}h0`);
    const blamed = nodes.filter((node) => node.rank);
    add("path", { class: "accumulated", d: line.join("") });
    for (const key of ["local", "loss"]) {
      add("path", { class: key, d: dots(measured(key), key), "stroke-width": nodes.length > 500 ? 2.5 : 5 });
    }
    add("path", { class: "blamed", d: dots(blamed, "mark") });
    for (let rank = 1; rank <= MOST_RANKS; rank++) {
      const node = blamed.find((each) => each.rank === rank);
      if (node) add("text", { class: "rank", x: x(node), y: y(node.mark) - 9 }, rank);
    }
    cursor = add("path", { class: "cursor" });
  }

  function pointAt(node) {
    pointed = node;
    cursor.setAttribute("d", `M${x(node)} ${INFINITE - 9}V${ZERO + 9}`);
    byId("readout").textContent =
      `${node.position + 1}. ${node.name} (${node.operator}), ${node.status}: ` +
      `local ${formatNumber(node.local)}, accumulated ${formatNumber(node.accumulated)}` +
      (node.rank ? `; culprit ${node.rank}, error ${formatNumber(node.mark)}` : "");
  }

  function nearest(event) {
    const box = plot.getBoundingClientRect();
    const [left, top] = [event.clientX - box.left, event.clientY - box.top];
    // In a dense plot many nodes share a pixel, and a culprit's large mark must win.
    const distance = (node) =>
      Math.hypot(x(node) - left, (y(node.mark) - top) / 4) - (node.rank ? 5 : 0);
    return nodes.reduce((best, node) => (distance(node) < distance(best) ? node : best));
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
