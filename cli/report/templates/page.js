// Moving about the page, and starting it.

/** Shows `#event-N`, `#shrink-N`, or `#shrink-N-M`, which is the fold in event N, opened at the event M. */
function show(target) {
  const [, what, seq, inner] = /^#(event|shrink)-(\d+)(?:-(\d+))?$/.exec(target) ?? [];
  if (what === "event" && events[seq - 1]) {
    byId("search").value = byId("kind").value = "";
    showLog(Number(seq));
    rowOf(byId("events"), seq).focus({ preventScroll: true });
    rowOf(byId("events"), seq).scrollIntoView({ block: "center" });
  } else if (what === "shrink" && byId(`shrink-${seq}`)) {
    const details = Object.assign(byId(`shrink-${seq}`), { hidden: false, open: true });
    showReplaced(details, Number(inner ?? 1));
    const row = inner && rowOf(details, inner);
    (row || details.querySelector("summary")).focus({ preventScroll: true });
    if (row) row.parentElement.scrollTop = 0;
    details.scrollIntoView({ block: "center" });
  } else {
    byId(target.slice(1))?.scrollIntoView();
  }
}

/** Goes to `target`, and leaves in the browser's history what Back needs. `from` is the link that was followed. */
function visit(target, from) {
  const shown = byId("events").querySelectorAll(".event"), row = from?.closest("#events .event");
  const place = {
    query: byId("search").value,
    kind: byId("kind").value,
    first: Number(shown[0]?.dataset.seq ?? 1),
    count: Math.max(shown.length, PAGE),
    row: row?.dataset.seq,
    top: (row ?? document.body).getBoundingClientRect().top,
  };
  history.replaceState(place, "");
  history.pushState(null, "", target);
  show(target);
}

function restore(place) {
  if (!place) return location.hash ? show(location.hash) : showLog();
  byId("search").value = place.query;
  byId("kind").value = place.kind;
  showLog(place.first, place.count);
  const row = place.row && rowOf(byId("events"), place.row);
  scrollBy(0, (row || document.body).getBoundingClientRect().top - place.top);
  if (row) row.focus({ preventScroll: true });
}

for (const time of document.querySelectorAll("time[data-at]")) time.textContent = when(Number(time.dataset.at));
for (const details of document.querySelectorAll(".shrink")) {
  details.ontoggle = () => details.querySelector(".replaced:empty") && showReplaced(details);
}
document.querySelector(".shrink:not([hidden]):has(.line.fold, .line.imported)")?.setAttribute("open", "");
byId("all-shrinks")?.addEventListener("click", (event) => {
  const rest = document.querySelectorAll(".shrink[hidden]");
  for (const details of rest) details.hidden = false;
  rest[0]?.querySelector("summary").focus();
  event.target.remove();
});

byId("theme").onclick = () => {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
};
byId("search").oninput = byId("kind").onchange = () => showLog();
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").focus();
});
addEventListener("click", (event) => {
  const link = event.target.closest?.("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  visit(link.hash, link);
});
history.scrollRestoration = "manual";
addEventListener("popstate", (event) => restore(event.state));

if (chart) startChart();
showLog();
restore(history.state);
