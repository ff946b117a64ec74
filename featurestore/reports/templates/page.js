const dialog = document.querySelector("dialog");
const byName = new Intl.Collator(undefined, { numeric: true }).compare;

function enlarge(card) {
  dialog.querySelector("h3").textContent = card.querySelector("h3").textContent;
  dialog.querySelector("div").replaceChildren(...card.cloneNode(true).children);
  dialog.showModal();
}

dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());

for (const list of document.querySelectorAll(".cards")) {
  const controls = list.previousElementSibling;
  const control = (selector) => controls.querySelector(selector);
  const cards = [...list.children];
  const texts = new Map(cards.map((card) => [card, card.textContent.toLowerCase()]));

  function filter() {
    const words = control("[type=search]").value.toLowerCase().split(/\s+/);
    const onlyFlagged = control("[name=only]")?.checked;
    for (const card of cards) {
      const matches = words.every((word) => texts.get(card).includes(word));
      card.hidden = !matches || Boolean(onlyFlagged && !card.classList.contains("flagged"));
    }
    control("output").value = `${cards.filter((card) => !card.hidden).length} of ${cards.length}`;
  }

  function sort() {
    const key = control("select").value;
    const direction = control("[name=reverse]").checked ? -1 : 1;
    const value = (card) => (key === "name" ? card.querySelector("h3").textContent : card.dataset[key]);
    const compare = key === "name" ? byName : (a, b) => a - b;
    // Unknown values come last in either direction.
    cards.sort((a, b) => !value(a) - !value(b) || direction * compare(value(a), value(b)));
    list.replaceChildren();
    cards.forEach((card) => list.append(card));
  }

  controls.addEventListener("input", (event) => (event.target.matches("select, [name=reverse]") ? sort() : filter()));
  list.addEventListener("click", (event) => {
    const card = event.target.closest("article");
    if (card && getSelection().isCollapsed) enlarge(card);
  });
  list.addEventListener("keyup", (event) => event.key === "Enter" && enlarge(event.target));
  filter();
}

for (const nav of document.querySelectorAll("nav")) {
  const buttons = [...nav.children];
  const panes = [...nav.parentElement.querySelectorAll(":scope > .pane")];
  nav.addEventListener("click", (event) => {
    if (!buttons.includes(event.target)) return;
    buttons.forEach((button, number) => {
      button.setAttribute("aria-pressed", button === event.target);
      panes[number].hidden = button !== event.target;
    });
  });
}

// Points on a map, and mistakes in a table, lead to their slides.
for (const link of document.querySelectorAll("a[*|href^='#slide-']")) {
  const card = document.getElementById((link.href.baseVal ?? link.hash).slice(1));
  if (link instanceof SVGElement) {
    const title = document.createElementNS(link.namespaceURI, "title");
    title.textContent = card.querySelector("h3").textContent;
    link.prepend(title);
  }
  link.addEventListener("click", (event) => {
    event.preventDefault();
    enlarge(card);
  });
}
