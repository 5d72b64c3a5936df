// Draws a folder on a canvas. The work depends on the number of pixels, and hardly on that of files.

const FONT = "12px system-ui, sans-serif";
const LINE_HEIGHT = 16;
const INK = "#14171c";
/** For nested folders, in turn. */
const FRAMES = ["#e9ecf1", "#d5dae2"];
const BORDER = 2;
/** A part needs this width to be given a name. */
const NAMED_WIDTH = 56;

class Treemap {
  constructor(canvas) {
    this.canvas = canvas;
    this.pen = canvas.getContext("2d");
    /** What was drawn. A folder comes before what is in it. */
    this.parts = [];
  }

  draw(folder, colourOf) {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    this.canvas.width = width * devicePixelRatio;
    this.canvas.height = height * devicePixelRatio;
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = FONT;
    this.pen.textBaseline = "middle";

    this.colourOf = colourOf;
    this.parts = [];
    this.drawInside(folder, { x: 0, y: 0, width, height }, 0);
  }

  /** The innermost part at a point of the canvas. */
  partAt(x, y) {
    return this.parts.findLast(
      (part) => x >= part.x && x < part.x + part.width && y >= part.y && y < part.y + part.height,
    );
  }

  drawInside(folder, area, depth) {
    for (const part of divide(shownIn(folder), area)) {
      if (part.isRest) {
        this.parts.push({ ...part, node: folder });
        this.fill(part, this.colourOf(mainFile(part.node)));
      } else if (part.node.children) {
        this.drawFolder(part, depth);
      } else {
        this.drawFile(part);
      }
    }
  }

  drawFolder(part, depth) {
    const folder = innermost(part.node);
    this.parts.push({ ...part, node: folder });
    if (part.width < NAMED_WIDTH || part.height < 4 * LINE_HEIGHT) {
      this.drawInside(folder, part, depth);
      return;
    }

    this.fill(part, FRAMES[depth % FRAMES.length]);
    this.write(folder.path.slice(part.node.parent.path.length + 1), part, 0);
    const inside = {
      x: part.x + BORDER,
      y: part.y + LINE_HEIGHT,
      width: part.width - 2 * BORDER,
      height: part.height - LINE_HEIGHT - BORDER,
    };
    this.drawInside(folder, inside, depth + 1);
  }

  drawFile(part) {
    this.parts.push(part);
    this.fill(part, this.colourOf(part.node));
    if (part.width >= NAMED_WIDTH) {
      this.write(part.node.name, part, 0);
      this.write(formatSize(part.node.size), part, 1);
    }
  }

  /** Leaves a gap to its neighbours, unless it is too small to spare one. */
  fill({ x, y, width, height }, colour) {
    const gap = Math.min(1, width / 6, height / 6);
    this.pen.fillStyle = colour;
    this.pen.fillRect(x, y, width - gap, height - gap);
  }

  /** Writes as much of `text` as fits on a line of a part, counted from 0. */
  write(text, part, line) {
    const MARGIN = 4;
    const room = part.width - 2 * MARGIN;
    if (part.height < (line + 1) * LINE_HEIGHT) {
      return;
    }
    let shown = text;
    let length = Math.min(text.length, Math.floor(room / 3));
    while (length > 0 && this.pen.measureText(shown).width > room) {
      length -= 1;
      shown = `${text.slice(0, length)}…`;
    }
    this.pen.fillStyle = INK;
    this.pen.fillText(shown, part.x + MARGIN, part.y + (line + 0.5) * LINE_HEIGHT + 1);
  }
}
