// The search of the tensors, and the picture of the chosen one. Names only ever become text.
"use strict";

const MOST_DRAWN = 4096;
const WIDTH = 360;
const LEFT = 16;
const rows = [...document.querySelectorAll("#tensors tbody tr")];
const picture = document.getElementById("picture");
const mesh = JSON.parse(picture.dataset.mesh);
const sizes = new Map(mesh);

const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const ways = (axes) => product(axes.map((axis) => sizes.get(axis)));

function make(name, attributes, ...children) {
  const node = ["h3", "p"].includes(name)
    ? document.createElement(name)
    : document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

// The digits of a number, most significant first, where each place has its own base.
function digits(number, bases) {
  return bases.map((base, at) => Math.floor(number / product(bases.slice(at + 1))) % base);
}

// Which block a device holds, counting in row-major order.
function blockOf(place, dims) {
  return dims.flat().reduce((sum, axis) => sum * sizes.get(axis) + place.get(axis), 0);
}

function slices(block, shape, dims) {
  const counts = dims.map(ways);
  const parts = digits(block, counts).map((index, d) => {
    const length = shape[d] / counts[d];
    return counts[d] > 1 ? `${index * length}:${(index + 1) * length}` : ":";
  });
  return parts.length ? `[${parts.join(", ")}]` : "the scalar";
}

// A grid of cells, each coloured for its block, with a label on top and one at the side.
function grid(id, cells, down, across, height, labels, blocks) {
  const width = (WIDTH - LEFT) / across;
  const gap = Math.min(width, height / down) / 8;
  const drawn = cells.map(({ block, says }, n) => {
    const hue = (215 + (300 * block) / blocks) % 360;
    return make("rect", {
      x: LEFT + (n % across) * width,
      y: 16 + (Math.floor(n / across) * height) / down,
      width,
      height: height / down,
      fill: `hsl(${hue} 62% ${blocks > 8 && block % 2 ? 52 : 62}%)`,
      "stroke-width": gap < 0.4 ? 0 : Math.min(2, gap),
      "shape-rendering": gap < 0.4 ? "crispEdges" : "auto",
      "data-block": block,
      "data-says": says,
    });
  });
  const side = `translate(10 ${16 + height / 2}) rotate(-90)`;
  return make(
    "svg",
    { id, viewBox: `0 0 ${WIDTH} ${height + 18}` },
    make("text", { x: (WIDTH + LEFT) / 2, y: 11, class: "middle" }, labels[1]),
    make("text", { transform: side, class: "middle" }, labels[0]),
    ...drawn,
  );
}

// The tensor as a matrix. Dimensions before `cut` run down, and the others across.
function tensorGrid(shape, dims, blocks) {
  const all = shape.map((_, d) => d);
  const split = all.filter((d) => ways(dims[d]) > 1);
  const cut = split.length > 1 ? split[1] : Math.max(0, shape.length - 1);
  const label = (side) => {
    const named = side.filter((d) => split.includes(d));
    if (!named.length) return side.length ? `${side.map((d) => shape[d]).join(" × ")}, whole` : "";
    return named.map((d) => `${shape[d]} over ${dims[d].join(", ")}`).join("; ");
  };
  const cells = Array.from({ length: Math.min(blocks, MOST_DRAWN) }, (_, block) => ({
    block,
    says: `Block ${slices(block, shape, dims)}`,
  }));
  const down = product(dims.slice(0, cut).map(ways));
  const labels = [all.slice(0, cut), all.slice(cut)].map(label);
  return grid("blocks", cells, down, blocks / down, shape.length > 1 ? 128 : 32, labels, blocks);
}

// The mesh as a matrix, folded between the two axes that make it nearest to a wide rectangle.
function deviceGrid(shape, dims, blocks) {
  const counts = mesh.map(([, size]) => size);
  const total = product(counts);
  const skew = (cut) => Math.abs(Math.log(total / product(counts.slice(0, cut)) ** 2 / 2));
  const cut = counts.map((_, n) => n).reduce((a, b) => (skew(b) < skew(a) ? b : a));
  const cells = Array.from({ length: Math.min(total, MOST_DRAWN) }, (_, number) => {
    const place = new Map(digits(number, counts).map((index, n) => [mesh[n][0], index]));
    const block = blockOf(place, dims);
    const where = [...place].map(([axis, index]) => `${axis}=${index}`).join(", ");
    return { block, says: `Device (${where}) holds ${slices(block, shape, dims)}` };
  });
  const down = product(counts.slice(0, cut));
  const labels = [mesh.slice(0, cut), mesh.slice(cut)].map((side) =>
    side.map(([axis, size]) => `${axis}=${size}`).join(", "),
  );
  labels[1] = `devices: ${labels[1]}`;
  return grid("devices", cells, down, total / down, Math.min(128, 32 * down), labels, blocks);
}

function choose(row) {
  for (const other of rows) other.removeAttribute("aria-current");
  row.setAttribute("aria-current", "true");
  const [shape, dims] = JSON.parse(row.dataset.layout);
  const blocks = ways(dims.flat());
  const devices = ways([...sizes.keys()]);
  const block = shape.map((size, d) => size / ways(dims[d])).join(", ");
  const holders = blocks < devices ? `${devices / blocks} devices` : "one device";
  let says = blocks > 1 ? `${blocks} blocks of [${block}], each on ${holders}.` : `Whole on ${holders}.`;
  if (devices > MOST_DRAWN) says += ` The first ${MOST_DRAWN} are drawn.`;
  picture.replaceChildren(
    make("h3", {}, ...row.cells[0].cloneNode(true).childNodes),
    make("p", { id: "caption" }, says),
    tensorGrid(shape, dims, blocks),
    deviceGrid(shape, dims, blocks),
    make("p", { id: "pointed", class: "faint" }),
  );
  point({ target: picture });
}

function point({ target }) {
  const { block, says } = target.dataset;
  for (const cell of picture.querySelectorAll("rect")) {
    cell.classList.toggle("dim", block !== undefined && cell.dataset.block !== block);
  }
  const line = document.getElementById("pointed");
  if (line) line.textContent = says ?? "Point at a block or a device.";
}

// Whether a line has the pieces of a glob, in order.
function has(line, word) {
  let at = 0;
  return word.split("*").every((piece) => {
    const found = line.indexOf(piece, at);
    at = found + piece.length;
    return found >= 0;
  });
}

function search(query) {
  const words = query.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const cells = [...row.cells].map((cell) => cell.textContent);
    const lines = [row.dataset.names, row.title, ...cells].join("\n").toLowerCase().split("\n");
    row.hidden = !words.every((word) => lines.some((line) => has(line, word)));
  }
  const shown = rows.filter((row) => !row.hidden);
  document.getElementById("count").textContent = `${shown.length} of ${rows.length} rows`;
  if (shown.length && !shown.some((row) => row.hasAttribute("aria-current"))) choose(shown[0]);
}

for (const row of rows) row.addEventListener("focus", () => choose(row));
picture.addEventListener("pointerover", point);
picture.addEventListener("pointerleave", point);
document.getElementById("search").addEventListener("input", (event) => search(event.target.value));
search("");
