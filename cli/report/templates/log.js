// Lists of events: the full log with its search, and what each fold replaced.

const PAGE = 50; // Events put on the page at a time.
const EXCERPT = { characters: 600, lines: 8, lead: 120 };
const expanded = new Set(); // The events that are shown whole.

function excerpt(body, pattern) {
  const from = Math.max((pattern ? body.search(pattern) : 0) - EXCERPT.lead, 0);
  const lines = body.slice(from, from + EXCERPT.characters).split("\n");
  const text = (pattern && pattern.test(body) ? lines : lines.slice(0, EXCERPT.lines)).join("\n");
  return (from ? "… " : "") + text + (from + text.length < body.length ? " …" : "");
}

function highlighted(text, pattern) {
  const pieces = new DocumentFragment();
  (pattern ? text.split(pattern) : [text]).forEach((piece, index) => {
    pieces.append(index % 2 ? element("mark", {}, piece) : piece);
  });
  return pieces;
}

function eventRow(event, pattern, tag) {
  const link = element("a", { href: `#event-${event.seq}` }, `#${event.seq}`);
  const head = element("div", { className: "head" }, link, element("b", {}, event.title), tag ?? "");
  head.append(element("time", {}, when(event.at)));
  const row = element("article", { className: "event", tabIndex: -1 }, head);
  Object.assign(row.dataset, { kind: event.kind, seq: event.seq });
  row.classList.toggle("taken-back", Boolean(event.takenBack));

  const boxes = [[event.call, "call"], [event.body, "body"]].filter(([text]) => text).map(([text, className]) => (
    { text, short: excerpt(text, pattern), box: row.appendChild(element("pre", { className })) }));
  const button = element("button", { type: "button" });
  function fill() {
    const whole = expanded.has(event.seq);
    for (const { text, short, box } of boxes) box.replaceChildren(highlighted(whole ? text : short, pattern));
    button.textContent = whole ? "Show less" : `Show all ${number(event.call.length + event.body.length)} characters`;
  }
  button.onclick = () => {
    const top = button.getBoundingClientRect().top, collapses = button.textContent === "Show less";
    expanded[collapses ? "delete" : "add"](event.seq);
    fill();
    // The text above the button has gone, so bring the button back to where the reader is looking.
    if (collapses) (row.closest(".pane") ?? window).scrollBy(0, button.getBoundingClientRect().top - top);
  };
  fill();
  if (boxes.some(({ text, short }) => text !== short)) row.append(button);
  return row;
}

/** Fills `box` with `count` events of `list` from `start`, and with buttons that reach the rest. */
function showPaged(box, list, makeRow, start = 0, count = PAGE) {
  function more(first, last, backwards) {
    if (first >= last) return "";
    const label = `Show ${backwards ? "earlier" : "later"} events (${number(last - first)} more)`;
    const button = element("button", { type: "button", className: "more" }, label);
    button.onclick = () => {
      const [from, to] = backwards ? [Math.max(last - PAGE, first), last] : [first, Math.min(first + PAGE, last)];
      const added = list.slice(from, to).map(makeRow);
      button.replaceWith(more(first, from, true), ...added, more(to, last, false));
      added.at(backwards ? -1 : 0).focus();
    };
    return button;
  }
  const shown = list.slice(start, start + count).map(makeRow);
  box.replaceChildren(more(0, start, true), ...shown, more(start + count, list.length, false));
}

const rowOf = (box, seq) => box.querySelector(`.event[data-seq="${seq}"]`);

function fateLink(event) {
  const { seq, tag, kind } = event.fate;
  return element("a", { href: `#shrink-${seq}-${event.seq}`, className: `tag ${kind}` }, tag);
}

/** Shows the events that the search and the filter let through, from the event `first` on. */
function showLog(first = 1, count = PAGE) {
  const query = byId("search").value.trim(), kind = byId("kind").value;
  const isOfKind = (event) => !kind || event.kind === kind || (kind === "result" && event.kind === "error");
  const pattern = query && new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  const matches = (event) => [event.body, event.call, event.title].some((text) => pattern.test(text));
  const found = events.filter((event) => isOfKind(event) && (!pattern || matches(event)));
  byId("found").textContent = `${number(found.length)} of ${number(events.length)} events`;
  const start = Math.max(found.findIndex((event) => event.seq >= first), 0);
  showPaged(byId("events"), found, (event) => eventRow(event, pattern, event.fate && fateLink(event)), start, count);
}

/** Fills a fold's pane with the events that it replaced, from the event `first` on. */
function showReplaced(details, first = 1) {
  const shrink = data.shrinks[details.dataset.index], box = details.querySelector(".replaced");
  const replaced = inSpans(shrink.spans), start = Math.max(replaced.findIndex((event) => event.seq >= first), 0);
  const isKept = (event) => event.kind !== "control" && shrink.kept.includes(event.seq);
  const tag = (event) => (isKept(event) ? element("span", { className: "tag fold" }, "kept word for word") : "");
  if (box) showPaged(box, replaced, (event) => eventRow(event, null, tag(event)), start);
}
