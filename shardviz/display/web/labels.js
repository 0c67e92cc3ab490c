// Keeps a drawn chart's text legible. Only the browser knows how wide a label is.

const LABEL_GAP = 3; // pixels

function measured(chart, selector) {
  return [...chart.querySelectorAll(selector)]
    .map((text) => ({ text, box: text.getBoundingClientRect() }))
    .filter(({ box }) => box.width);
}

function collide({ box: a }, { box: b }, gap = LABEL_GAP) {
  const slack = 0.25 * a.height; // a line's box is higher than its letters
  const across = a.left < b.right + gap && b.left < a.right + gap;
  return across && a.top < b.bottom - slack && b.top < a.bottom - slack;
}

// Shows every n-th number under the chart, for the least n that leaves them apart.
function thinTicks(chart) {
  if (chart.layout.xaxis.ticktext) return;
  const ticks = measured(chart, ".xtick text").sort((a, b) => a.box.left - b.box.left);
  const crowded = (n) => ticks.some((tick, at) => at % n === 0 && ticks[at + n] && collide(tick, ticks[at + n]));
  let every = 1;
  while (crowded(every)) every += 1;
  ticks.forEach(({ text }, at) => text.toggleAttribute("data-crowded", at % every !== 0));
}

// Of labels that run together the highest stays, and hovering gives the others. A value that runs
// into a taller bar goes too, as it would lose its first digit.
function thinLabels(chart) {
  const kept = [];
  const labels = measured(chart, ".bartext-outside, .textpoint text");
  const isValue = ({ text }) => text.matches(".bartext-outside");
  const bars = labels.some(isValue) ? measured(chart, ".barlayer .point path") : [];
  for (const label of labels.sort((a, b) => a.box.top - b.box.top)) {
    const onBar = isValue(label) && bars.some((bar) => bar.box.height && collide(label, bar, -1));
    const crowded = onBar || kept.some((other) => collide(label, other));
    label.text.toggleAttribute("data-crowded", crowded);
    if (!crowded) kept.push(label);
  }
  return kept;
}

// Breaks each guide, such as the mean, where it would strike a label out.
function breakGuides(chart, labels) {
  for (const path of chart.querySelectorAll(".layer-above .shapelayer path")) {
    const ends = path.getAttribute("d").match(/^M([-\d.]+),([-\d.]+)L([-\d.]+),([-\d.]+)$/);
    if (!ends) continue; // it is broken already
    const [x0, y0, x1, y1] = ends.slice(1).map(Number);
    const { left, top } = path.ownerSVGElement.getBoundingClientRect();
    const level = y0 === y1;
    const [place, first, last] = level ? [y0, x0, x1] : [x0, y0, y1];
    const gaps = labels
      .map(({ box }) => [[box.left - left, box.right - left], [box.top - top, box.bottom - top]])
      .map((spans) => (level ? spans : spans.reverse()))
      .filter(([, [low, high]]) => low < place && place < high)
      .map(([along]) => along)
      .sort((a, b) => a[0] - b[0]);
    if (!gaps.length) continue;
    const point = (at) => (level ? `${at},${place}` : `${place},${at}`);
    let from = Math.min(first, last);
    let pieces = "";
    for (const [start, stop] of [...gaps, [Math.max(first, last) + LABEL_GAP]]) {
      if (start - LABEL_GAP > from) pieces += `M${point(from)}L${point(start - LABEL_GAP)}`;
      from = Math.max(from, stop + LABEL_GAP);
    }
    path.setAttribute("d", `${pieces}m0,0`);
  }
}

function tidyLabels(chart) {
  if (!chart.layout) return; // it was cleared meanwhile
  thinTicks(chart);
  breakGuides(chart, thinLabels(chart));
}
