// The image's files as a tree. A node's `weight` is the size of what is shown of it.

/** Builds the tree from the lists that `page.rs` writes. A folder has `children`. */
function buildTree(data) {
  const folders = [];
  for (const [parentPosition, name] of data.folders) {
    const parent = folders[parentPosition];
    const path = parent ? `${parent.path}/${name}` : "";
    const folder = { id: folders.length, parent, name, path, children: [], weight: 0, count: 0 };
    parent?.children.push(folder);
    folders.push(folder);
  }

  const files = [];
  for (const [folderPosition, name, size, layer, owner, waste, detail] of data.files) {
    const parent = folders[folderPosition];
    const file = { parent, name, size, layer, package: owner, waste, detail, weight: 0, count: 0 };
    parent.children.push(file);
    files.push(file);
  }
  return { root: folders[0], folders, files };
}

function pathOf(node) {
  return node.parent ? `${node.parent.path}/${node.name}` : "/";
}

/** Shows only the files for which `isShown` holds. */
function weigh(tree, isShown) {
  for (const folder of tree.folders) {
    folder.weight = 0;
    folder.count = 0;
    folder.shown = null;
  }
  const addToParent = (node) => {
    node.parent.weight += node.weight;
    node.parent.count += node.count;
  };
  for (const file of tree.files) {
    file.count = isShown(file) ? 1 : 0;
    file.weight = file.count * file.size;
    addToParent(file);
  }
  // A folder comes after its parent, so this finishes each before it is added.
  tree.folders.slice(1).reverse().forEach(addToParent);
}

/** What is shown in a folder, largest first. */
function shownIn(folder) {
  folder.shown ??= folder.children.filter((node) => node.count).sort((a, b) => b.weight - a.weight);
  return folder.shown;
}

/** Goes down through folders that show nothing but one other folder. */
function innermost(folder) {
  while (shownIn(folder).length === 1 && shownIn(folder)[0].children) {
    folder = shownIn(folder)[0];
  }
  return folder;
}

/** The file that stands for a node which is too small to be drawn in parts. */
function mainFile(node) {
  while (node.children) {
    node = shownIn(node)[0];
  }
  return node;
}

/** The shown bytes under a folder, for each value of a field of the files. Largest first. */
function sumBy(folder, field) {
  const sums = new Map();
  const pending = [folder];
  while (pending.length) {
    for (const node of pending.pop().children) {
      if (node.count && node.children) {
        pending.push(node);
      } else if (node.count) {
        sums.set(node[field], (sums.get(node[field]) ?? 0) + node.weight);
      }
    }
  }
  return [...sums].sort((a, b) => b[1] - a[1]);
}

/** As the terminal shows it: `1.46 GB`. */
function formatSize(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  let unit = 0;
  while (bytes >= 1000 && unit < units.length - 1) {
    bytes /= 1000;
    unit += 1;
  }
  return `${unit ? bytes.toFixed(2) : bytes} ${units[unit]}`;
}
