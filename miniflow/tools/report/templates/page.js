const pages = [...document.querySelectorAll("nav a")];
const panel = document.querySelector("aside");

function showPage() {
  const target = document.getElementById(location.hash.slice(1));
  const page = target?.closest("section") ?? document.querySelector("section");
  for (const section of document.querySelectorAll("section")) section.hidden = section !== page;
  for (const link of pages) link.classList.toggle("current", link.hash === `#${page.id}`);
  select(null);
  if (target && target !== page) target.scrollIntoView();
  else scrollTo(0, 0);
}

// Opens an op's card, and lights up its arrows on both sides of a pass.
function select(op) {
  for (const lit of document.querySelectorAll(".lit")) lit.classList.remove("lit");
  panel.hidden = !op;
  if (!op) return;
  panel.classList.toggle("left", op.getBoundingClientRect().left > innerWidth * 0.55);
  const { card, copies, box } = op.dataset;
  const content = document.getElementById(`card-${card}`).content.cloneNode(true);
  document.getElementById("card").replaceChildren(content);
  document.getElementById("copies").textContent = copies > 1 ? `The first of ${copies}` : "";
  const linked = `[data-box="${box}"], [data-from="${box}"], [data-to="${box}"]`;
  for (const each of op.closest(".pair, .phases > div")?.querySelectorAll(linked) ?? []) {
    each.classList.add("lit");
  }
}

addEventListener("hashchange", showPage);
addEventListener("click", ({ target }) => {
  if (!panel.contains(target) || target.id === "close") select(target.closest("[data-card]"));
});
addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (event.key === "Escape") select(null);
  if (event.key === "Enter" && event.target.dataset.card) select(event.target);
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const current = pages.findIndex((link) => link.classList.contains("current"));
  if (step) pages[current + step]?.click();
});
showPage();
