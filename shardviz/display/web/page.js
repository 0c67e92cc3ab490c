// The offline page around canvas.js: it shows the stored picture for the chosen tab and rank.

const { pictures, pool } = JSON.parse(document.getElementById("data").textContent);
const selector = document.getElementById("rank");
const tabs = [...document.querySelectorAll("[role=tab]")];
const headlines = [...document.querySelectorAll("header")];
let open = 0;

const canvas = mountCanvas(document.getElementById("canvas"), Promise.resolve(Plotly), (control, rank) => {
  if (control !== "rank" || !(rank in pictures)) return;
  selector.value = rank;
  draw();
});

function draw() {
  tabs.forEach((tab, index) => tab.setAttribute("aria-selected", index === open));
  headlines.forEach((headline, index) => (headline.hidden = index !== open));
  const blocks = pictures[selector?.value ?? 0][open].map((place) => pool[place]);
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
