// Connects the controls to the treemap. Names from the image reach the page only as `textContent`.

const GREY = "#b4bac4";
const PALETTE = [
  "#7fb2e8", "#f5b25f", "#7fcf9a", "#f08c86", "#b9a0e8", "#e6d566",
  "#6fd0d4", "#f0a3cf", "#b5cf6b", "#cfa483", "#8f9af0", "#5fb3a1",
];
/** Hues this many degrees apart do not come round to the same one. */
const GOLDEN_ANGLE = 137.5;
const LEGEND_ROWS = PALETTE.length;
const ENTRY_ROWS = 100;

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const tree = buildTree(data);
const treemap = new Treemap(byId("map"));

/** The ways to colour, each under the field of a file that it goes by. */
const MODES = {
  package: { title: "Packages", names: data.packages, hasNone: true },
  layer: { title: "Layers", names: data.layers, hasNone: false },
  waste: { title: "What could go", names: data.wastes, hasNone: true },
};

const view = {
  folder: tree.root,
  mode: "package",
  /** The row of the legend to which the map is limited, if any. */
  only: null,
};

/** The largest get the palette, and the rest get pale colours. They last through zooming. */
function assignColours() {
  weigh(tree, () => true);
  for (const [field, mode] of Object.entries(MODES)) {
    const values = sumBy(tree.root, field).map(([value]) => value);
    const coloured = values.filter((value) => value > 0 || !mode.hasNone);
    const colourAt = (rank) => PALETTE[rank] ?? `hsl(${rank * GOLDEN_ANGLE} 40% 80%)`;
    mode.colours = new Map(coloured.map((value, rank) => [value, colourAt(rank)]));
  }
}

function colourOfValue(value) {
  return MODES[view.mode].colours.get(value) ?? GREY;
}

function colourOfFile(file) {
  return colourOfValue(file[view.mode]);
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function row(colour, name, size, onclick) {
  const swatch = element("span", "", "swatch");
  swatch.style.background = colour;
  const button = Object.assign(element("button", "", "row"), { title: name, onclick });
  button.append(swatch, element("span", name, "name"), element("span", formatSize(size), "size"));
  return button;
}

function fillList(id, items, limit, toRow) {
  byId(id).replaceChildren(...items.slice(0, limit).map(toRow));
  if (items.length > limit) {
    byId(id).append(element("div", `and ${items.length - limit} more`, "more"));
  }
}

function showLegend() {
  const mode = MODES[view.mode];
  byId("legend-title").textContent = mode.title;
  fillList("legend", sumBy(view.folder, view.mode), LEGEND_ROWS, ([value, size]) => {
    const button = row(colourOfValue(value), mode.names[value], size, () => {
      view.only = view.only === value ? null : value;
      filter();
    });
    button.setAttribute("aria-pressed", view.only === value);
    return button;
  });
}

function showEntries() {
  fillList("entries", shownIn(view.folder), ENTRY_ROWS, (node) => {
    const name = node.children ? `${node.name}/` : node.name;
    const button = row(colourOfFile(mainFile(node)), name, node.weight, () => zoomTo(node));
    button.title = describe(node).join("\n");
    return button;
  });
}

function showTrail() {
  const buttons = [];
  for (let folder = view.folder; folder; folder = folder.parent) {
    const button = element("button", `${folder.name}/`);
    button.onclick = () => goTo(folder);
    buttons.unshift(button);
  }
  byId("trail").replaceChildren(...buttons);
  byId("total").textContent = sizeAndCount(view.folder);
}

function show() {
  showTrail();
  showLegend();
  showEntries();
  treemap.draw(view.folder, colourOfFile);
  byId("tip").hidden = true;
}

function sizeAndCount({ weight, count }) {
  return `${formatSize(weight)} in ${count} ${count === 1 ? "file" : "files"}`;
}

function describe(node) {
  if (node.children) {
    return [pathOf(node), sizeAndCount(node)];
  }
  const size = formatSize(node.size);
  const lines = [pathOf(node), `${size}, ${data.packages[node.package]}`, `layer ${data.layers[node.layer]}`];
  if (node.waste) {
    lines.push(`could go: ${data.wastes[node.waste]}${node.detail && ` (${node.detail})`}`);
  }
  return lines;
}

function goTo(folder) {
  if (folder !== view.folder) {
    view.folder = folder;
    // So that the browser's Back button zooms out again.
    history.pushState(folder.id, "");
    show();
  }
}

function zoomTo(node) {
  goTo(node.children ? innermost(node) : node.parent);
}

/** Limits the map to what matches the search and the chosen row of the legend. */
function filter() {
  const words = byId("search").value.trim().toLowerCase();
  const packageMatches = data.packages.map((name, value) => value > 0 && name.toLowerCase().includes(words));
  const matches = (file) => {
    file.searchText ??= pathOf(file).toLowerCase();
    return packageMatches[file.package] || file.searchText.includes(words);
  };
  const isChosen = (file) => view.only === null || file[view.mode] === view.only;
  weigh(tree, (file) => isChosen(file) && (!words || matches(file)));

  while (view.folder.count === 0 && view.folder.parent) {
    view.folder = view.folder.parent;
  }
  show();
}

function nodeUnder(event) {
  const { left, top } = byId("map").getBoundingClientRect();
  return treemap.partAt(event.clientX - left, event.clientY - top)?.node;
}

function showTip(event) {
  const OFFSET = 14;
  const tip = byId("tip");
  const node = nodeUnder(event);
  tip.hidden = !node;
  if (node) {
    tip.replaceChildren(...describe(node).map((line) => element("div", line)));
    const left = Math.min(event.clientX + OFFSET, innerWidth - tip.offsetWidth - OFFSET);
    const fitsBelow = event.clientY + OFFSET + tip.offsetHeight < innerHeight;
    tip.style.left = `${Math.max(0, left)}px`;
    tip.style.top = `${fitsBelow ? event.clientY + OFFSET : event.clientY - OFFSET - tip.offsetHeight}px`;
  }
}

byId("map").onmousemove = showTip;
byId("map").onmouseleave = () => (byId("tip").hidden = true);
byId("map").onclick = (event) => {
  const node = nodeUnder(event);
  if (node) {
    zoomTo(node);
  }
};
byId("search").oninput = filter;
byId("modes").onchange = (event) => {
  view.mode = event.target.value;
  view.only = null;
  filter();
};
window.onkeydown = (event) => {
  if (event.key === "Escape" && event.target !== byId("search")) {
    goTo(view.folder.parent ?? tree.root);
  }
};
window.onpopstate = (event) => {
  view.folder = tree.folders[event.state] ?? tree.root;
  filter();
};
window.onresize = show;

document.title = data.title;
byId("title").textContent = data.title;
byId("subtitle").textContent = data.subtitle;
byId("report").textContent = data.report;
// A browser may have restored the controls from an earlier visit.
view.mode = document.querySelector("#modes :checked").value;
assignColours();
filter();
