// The offline page around canvas.js: it shows the stored picture for the chosen tab and rank.

const { start, pictures, pool } = JSON.parse(document.getElementById("data").textContent);
const selector = document.getElementById("rank");
const tabs = [...document.querySelectorAll("[role=tab]")];
const headlines = [...document.querySelectorAll("header")];
let open = start.tab;
// The selector has autocomplete="off", or Back would restore its value with no event.
if (selector) selector.value = start.rank;

function pick(_control, rank) {
  selector.value = rank;
  draw();
}

const canPick = (_control, rank) => Boolean(selector) && rank in pictures;
const canvas = mountCanvas(document.getElementById("canvas"), Promise.resolve(Plotly), pick, canPick);

function draw() {
  tabs.forEach((tab, index) => tab.setAttribute("aria-selected", index === open));
  headlines.forEach((headline, index) => (headline.hidden = index !== open));
  const blocks = pictures[selector?.value ?? start.rank][open].map((place) => pool[place]);
  canvas.show(blocks.map((block) => ({ ...block, data: block.data?.map((place) => pool[place]) })));
}

tabs.forEach((tab, index) =>
  tab.addEventListener("click", () => {
    open = index;
    draw();
  }),
);
selector?.addEventListener("change", draw);
draw();

// In a notebook's cell, the frame is as high as the page.
if (window.frameElement) {
  const fit = () => (frameElement.style.height = `${Math.ceil(document.body.getBoundingClientRect().height) + 2}px`);
  new ResizeObserver(fit).observe(document.body);
}
