// Uses the page as a person would, through its controls and its pixels, and notes what it shows.
(async () => {
  const seen = { errors: [], shares: {} };
  addEventListener("error", (event) => seen.errors.push(event.message));

  const find = (selector) => document.querySelector(selector);
  const texts = (selector) => [...document.querySelectorAll(selector)].map((it) => it.textContent);
  const place = () => [find("#trail").textContent, find("#total").textContent];
  const map = find("#map");

  function pointAtMap(type) {
    const { left, top, width, height } = map.getBoundingClientRect();
    map.dispatchEvent(new MouseEvent(type, { clientX: left + width / 3, clientY: top + height / 2 }));
  }

  function search(words) {
    find("#search").value = words;
    find("#search").dispatchEvent(new Event("input"));
    return place();
  }

  /** For each row of the legend, its share of the pixels that have a colour of the legend. */
  function sharesOfLegend() {
    const pixels = map.getContext("2d").getImageData(0, 0, map.width, map.height).data;
    const counts = new Map();
    for (let at = 0; at < pixels.length; at += 4) {
      const colour = `rgb(${pixels[at]}, ${pixels[at + 1]}, ${pixels[at + 2]})`;
      counts.set(colour, (counts.get(colour) ?? 0) + 1);
    }
    const rows = [...document.querySelectorAll("#legend .row")];
    const pixelsOf = (row) => counts.get(row.querySelector(".swatch").style.backgroundColor) ?? 0;
    const total = rows.reduce((sum, row) => sum + pixelsOf(row), 0);
    return Object.fromEntries(rows.map((row) => [row.title, pixelsOf(row) / total]));
  }

  try {
    seen.start = place();
    for (const mode of ["layer", "package", "waste"]) {
      find(`[value=${mode}]`).click();
      seen.shares[mode] = sharesOfLegend();
    }

    pointAtMap("mousemove");
    seen.tip = texts("#tip div");
    pointAtMap("click");
    seen.zoomed = place();
    dispatchEvent(new KeyboardEvent("keydown", { key: "Escape" }));
    seen.escaped = place();
    history.back();
    await new Promise((done) => addEventListener("popstate", done));
    seen.back = place();

    find("#trail button").click();
    seen.by_path = search("ROCBLAS/lib");
    seen.by_package = search("tools 2");
    seen.by_nothing = search("no such file");
    search("onerror");
    pointAtMap("mousemove");
    seen.hostile_tip = texts("#tip div");
    pointAtMap("click");
    seen.made_by_names = document.querySelectorAll("img, h1:not(#title)").length;

    find("#trail button").click();
    search("");
    find("#legend [title^=removed]").click();
    seen.by_legend = place();
    seen.title = document.title;
  } catch (error) {
    seen.errors.push(error.stack);
  }

  // As numbers, which the browser prints without escaping them.
  const output = document.createElement("output");
  output.textContent = new TextEncoder().encode(JSON.stringify(seen)).join();
  document.body.append(output);
})();
