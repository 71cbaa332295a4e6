// Keeps the page current by fetching it again. The server does all the rendering and escaping.
const filter = /** @type {HTMLInputElement} */ (document.getElementById("filter"));
const report = /** @type {HTMLElement} */ (document.querySelector("main"));

async function refresh() {
  const wanted = filter.value;
  try {
    const query = new URLSearchParams({ filter: wanted });
    const reply = await fetch(`?${query}`, { signal: AbortSignal.timeout(10_000) });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    const fresh = page.querySelector("main");
    document.body.classList.toggle("stale", fresh === null);
    // Replacing the text would drop a selection that someone is about to copy.
    const selecting = getSelection()?.toString() && document.activeElement !== filter;
    if (fresh && wanted === filter.value && !selecting) {
      report.replaceChildren(...Array.from(fresh.childNodes));
    }
  } catch {
    document.body.classList.add("stale");
  }
}

async function follow() {
  if (!document.hidden) await refresh();
  setTimeout(follow, 1000);
}

filter.addEventListener("input", refresh);
setTimeout(follow, 1000);
