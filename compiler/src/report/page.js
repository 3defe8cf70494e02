const list = document.getElementById("nodes");
const filter = document.getElementById("filter");
const order = document.getElementById("order");
const rows = [...list.children];

function arrange() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  const measure = (row) => Number(row.dataset[order.value] ?? -1e9);
  for (const row of rows) {
    row.hidden = !words.every((word) => row.dataset.words.toLowerCase().includes(word));
  }
  [...rows].sort((a, b) => measure(b) - measure(a)).forEach((row) => list.append(row));
  // Edges mean nothing once rows are missing or moved.
  list.classList.toggle("rearranged", words.length > 0 || order.value !== "place");
}

filter.addEventListener("input", arrange);
order.addEventListener("change", arrange);
document.querySelector(".bars").addEventListener("click", () => {
  filter.value = "";
  arrange();
});
