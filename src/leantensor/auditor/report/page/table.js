// The table of nodes. Only one page of rows is in the document at a time.

const PAGE_SIZE = 50;
const STATUS_ORDER = { faulty: 0, unchecked: 1, ok: 2 };
const collator = new Intl.Collator("en", { numeric: true });
const figure = (key, hint) => {
  const title = FIGURES[key][0].toUpperCase() + FIGURES[key].slice(1);
  return { key, title, hint, format: (value) => formatFigure(key, value) };
};
const columns = [
  { key: "position", title: "#", format: (position) => position + 1 },
  { key: "name", title: "Node", compare: collator.compare },
  { key: "operator", title: "Operator", compare: collator.compare },
  { key: "status", title: "Status", compare: (a, b) => STATUS_ORDER[a] - STATUS_ORDER[b] },
  figure("local", "The node's own error, on right inputs"),
  figure("accumulated", "The error when the backend runs on its own results"),
  figure("score", "The error as a share of what rounding explains; above 1 is faulty"),
  { ...figure("loss", "Its layer's error against the original"), optional: true },
  { ...figure("impact", "The share of the outputs' error that goes when it alone is exact"), optional: true },
].filter(({ key, optional }) => !optional || nodes.some((node) => node[key] !== null));
const table = byId("nodes");
const view = { column: columns[0], direction: 1, page: 0, rows: nodes, chosen: null, filter: null };

function compareNodes(first, second) {
  const [a, b] = [first[view.column.key], second[view.column.key]];
  if (a === null || b === null) return (a === null) - (b === null); // last, in either direction
  return view.direction * (view.column.compare?.(a, b) ?? (a > b) - (a < b));
}

const filter = () => [searchable(byId("search").value.trim()), byId("status").value];

function selectRows() {
  const [text, status] = filter();
  view.filter = filter().join();
  const words = text.split(/\s+/);
  const matches = (node) => words.every((word) => node.text.includes(word));
  view.rows = nodes.filter((node) => matches(node) && (!status || node.status === status));
  view.rows.sort(compareNodes);
  for (const column of columns) column.header.removeAttribute("aria-sort");
  view.column.header.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
}

function addRow(node) {
  const row = append(table.tBodies[0], "tr", "", node === view.chosen ? "chosen" : "");
  for (const { key, format } of columns) {
    if (format) append(row, "td", format(node[key]), "number");
    else append(row, "td", key === "status" ? "" : node[key], key);
  }
  for (const detail of [node.original && `in the original: ${node.original}`, node.shapes, node.reason]) {
    if (detail) append(row.querySelector(".name"), "small", detail);
  }
  const status = row.querySelector(".status");
  append(status, "span", node.status, `badge ${node.status}`);
  const card = byId(`culprit-${node.rank}`);
  if (!card) return;
  append(status, "button", `culprit ${node.rank}`, "link").addEventListener("click", () => {
    card.open = (card.closest(".alike") ?? card).open = true;
    card.scrollIntoView();
    card.querySelector("summary").focus();
  });
}

function showPage(page) {
  view.page = page;
  const total = view.rows.length;
  const [start, end] = [page * PAGE_SIZE, Math.min((page + 1) * PAGE_SIZE, total)];
  table.tBodies[0].replaceChildren();
  view.rows.slice(start, end).forEach(addRow);
  table.parentElement.scrollTop = 0;
  byId("range").textContent = total ? `${start + 1}–${end} of ${total}` : "No node matches.";
  byId("previous").disabled = page === 0;
  byId("next").disabled = end === total;
}

function refresh() {
  selectRows();
  showPage(0);
}

function openNode(node) {
  if (!view.rows.includes(node)) {
    byId("search").value = byId("status").value = "";
    selectRows();
  }
  view.chosen = node;
  showPage(Math.floor(view.rows.indexOf(node) / PAGE_SIZE));
  const row = table.querySelector(".chosen");
  row.tabIndex = -1;
  row.scrollIntoView({ block: "center" });
  row.focus({ preventScroll: true });
}

for (const column of columns) {
  column.header = append(table.tHead.rows[0], "th", "", column.format ? "number" : "");
  column.header.title = column.hint ?? "";
  append(column.header, "button", column.title).addEventListener("click", () => {
    const largestFirst = column.format && column.key !== "position";
    view.direction = view.column === column ? -view.direction : largestFirst ? -1 : 1;
    view.column = column;
    refresh();
  });
}
for (const link of document.querySelectorAll("[data-node]")) {
  const open = () => openNode(nodes[link.dataset.node]);
  link.addEventListener("click", open);
  link.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    open();
  });
}
byId("search").addEventListener("input", refresh);
byId("status").addEventListener("change", refresh);
for (const [id, step] of [["previous", -1], ["next", 1]]) {
  byId(id).addEventListener("click", () => {
    showPage(view.page + step);
    byId("listing").scrollIntoView();
  });
}
// Going back restores the controls after this script has run, and fires no event of theirs.
addEventListener("pageshow", () => setTimeout(() => view.filter === filter().join() || refresh()));
refresh();
startPlot(openNode);
