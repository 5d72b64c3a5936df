// Divides a rectangle among nodes, in parts that are as nearly square as can be.

/** A part of fewer pixels than this is not drawn by itself. */
const SMALLEST_AREA = 12;

/**
 * Returns a rectangle for each of `nodes`, which are sorted largest first. Those that would be too
 * small share the last one, which has the first of them as its node and is marked `isRest`.
 */
function divide(nodes, area) {
  const total = nodes.reduce((sum, node) => sum + node.weight, 0);
  const pixelsPerByte = (area.width * area.height) / total;
  const pixels = (node) => node.weight * pixelsPerByte;

  const parts = [];
  let free = area;
  let start = 0;
  while (start < nodes.length && nodes[start].weight > 0) {
    if (pixels(nodes[start]) < SMALLEST_AREA) {
      parts.push({ ...free, node: nodes[start], isRest: true });
      break;
    }

    // A strip along the shorter side grows for as long as that makes its worst part squarer.
    const length = Math.min(free.width, free.height);
    const elongation = (last, sum) => {
      const square = (sum / length) ** 2;
      return Math.max(pixels(nodes[start]) / square, square / pixels(nodes[last]));
    };
    let end = start + 1;
    let sum = pixels(nodes[start]);
    while (end < nodes.length && elongation(end, sum + pixels(nodes[end])) <= elongation(end - 1, sum)) {
      sum += pixels(nodes[end]);
      end += 1;
    }

    free = placeStrip(nodes.slice(start, end), sum / length, free, parts);
    start = end;
  }
  return parts;
}

/** Adds the nodes' rectangles to `parts`, and returns what is left of `free`. */
function placeStrip(nodes, thickness, free, parts) {
  const total = nodes.reduce((sum, node) => sum + node.weight, 0);
  const isUpright = free.width >= free.height;
  let { x, y } = free;
  for (const node of nodes) {
    const share = node.weight / total;
    if (isUpright) {
      parts.push({ x, y, width: thickness, height: share * free.height, node });
      y += share * free.height;
    } else {
      parts.push({ x, y, width: share * free.width, height: thickness, node });
      x += share * free.width;
    }
  }
  return isUpright
    ? { ...free, x: free.x + thickness, width: free.width - thickness }
    : { ...free, y: free.y + thickness, height: free.height - thickness };
}
