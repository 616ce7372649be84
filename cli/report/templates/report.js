"use strict";
// Whatever comes from the session is set as text, never as markup.

const PAGE = 50; // Events put on the page at a time.
const EXCERPT = { characters: 600, lines: 8 };
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const events = data.events.map(([kind, title, at, body], index) => ({ seq: index + 1, kind, title, at, body }));
const steps = data.steps.map(([seq, asked, tokens, cached, estimated, window, low, soft, high]) => (
  { seq, asked, tokens, cached, estimated, window, low, soft, high }));
const number = new Intl.NumberFormat("en").format;
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const when = (at) => (Number.isNaN(new Date(at).getTime()) ? "unknown time" : dates.format(at));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function replacedBy(shrink) {
  return shrink.spans.flatMap(([first, last]) => events.slice(first - 1, last));
}

// The log

function excerpt(body, pattern) {
  const from = Math.max((pattern ? body.search(pattern) : 0) - 120, 0);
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
  const shown = excerpt(event.body, pattern);
  const body = element("pre", {}, highlighted(shown, pattern));
  const row = element("article", { className: "event", tabIndex: -1 }, head, body);
  row.dataset.kind = event.kind;
  if (shown !== event.body) {
    const label = `Show all ${number(event.body.length)} characters`;
    const button = element("button", { type: "button" }, label);
    let whole = false;
    button.onclick = () => {
      whole = !whole;
      body.replaceChildren(highlighted(whole ? event.body : shown, pattern));
      button.textContent = whole ? "Show less" : label;
    };
    row.append(button);
  }
  return row;
}

/** Fills `box` with a page of `list` from `start`, and with buttons that reach the rest. Returns the first row. */
function showPaged(box, list, makeRow, start = 0) {
  function more(first, last, backwards) {
    if (first >= last) return "";
    const label = `Show ${backwards ? "earlier" : "later"} events (${number(last - first)} more)`;
    const button = element("button", { type: "button", className: "more" }, label);
    button.onclick = () => {
      const [from, to] = backwards ? [Math.max(last - PAGE, first), last] : [first, Math.min(first + PAGE, last)];
      const rows = list.slice(from, to).map(makeRow);
      button.replaceWith(more(first, from, true), ...rows, more(to, last, false));
      rows.at(backwards ? -1 : 0).focus();
    };
    return button;
  }
  const rows = list.slice(start, start + PAGE).map(makeRow);
  box.replaceChildren(more(0, start, true), ...rows, more(start + PAGE, list.length, false));
  return rows[0];
}

function fate(event) {
  const shrink = event.replacedBy;
  const label = shrink?.kind === "fold" ? "folded" : "pruned";
  return shrink && element("a", { href: `#shrink-${shrink.seq}`, className: "tag" }, label);
}

function showLog(start = 0) {
  const query = byId("search").value.trim(), kind = byId("kind").value;
  const pattern = query && new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  const found = events.filter((event) => (
    (!kind || event.kind === kind) && (!pattern || pattern.test(event.body) || pattern.test(event.title))));
  byId("found").textContent = `${number(found.length)} of ${number(events.length)} events`;
  return showPaged(byId("events"), found, (event) => eventRow(event, pattern, fate(event)), start);
}

function go(target) {
  const [, what, seq] = /^#(event|shrink)-(\d+)$/.exec(target) ?? [];
  if (what === "event" && events[seq - 1]) {
    byId("search").value = byId("kind").value = "";
    const row = showLog(seq - 1);
    row.focus({ preventScroll: true });
    row.scrollIntoView({ block: "center" });
  } else if (what === "shrink" && byId(`shrink-${seq}`)) {
    const details = Object.assign(byId(`shrink-${seq}`), { hidden: false, open: true });
    details.querySelector("summary").focus();
  }
}

// The chart

const SIGNS = { fold: "m0-5l5 5l-5 5l-5-5z", prune: "m0-4a4 4 0 1 1-.01 0z", failed: "m-4-4l8 8m0-8l-8 8" };
const chart = byId("chart");
let picked = 0, scale = null, cursor = null;

function draw(tag, attributes, text = "") {
  const made = document.createElementNS(chart.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return chart.appendChild(made);
}

function ticks(most, wanted) {
  const rough = Math.max(most / wanted, 1), unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough);
  return Array.from({ length: Math.floor(most / gap) + 1 }, (_, index) => index * gap);
}

function drawChart() {
  const { width, height } = chart.getBoundingClientRect();
  const last = steps.at(-1), left = 46, right = width - (last.window ? 56 : 20), top = 26, bottom = height - 28;
  const sizes = [...steps.map((step) => Math.max(step.tokens, step.window)), ...data.shrinks.flatMap((s) => s.sizes)];
  const most = sizes.reduce((a, b) => Math.max(a, b), 1);
  const pitch = (right - left) / steps.length;
  const edge = (index) => left + index * pitch, y = (tokens) => bottom - (tokens / most) * (bottom - top);
  scale = { left, pitch, top, bottom, y };
  chart.replaceChildren();

  for (const tokens of ticks(most, 6)) {
    draw("path", { class: "grid", d: `M${left} ${y(tokens)}H${right}` });
    draw("text", { x: left - 7, y: y(tokens) + 4, "text-anchor": "end" }, short(tokens));
  }
  for (const step of ticks(steps.length, width / 90)) {
    draw("text", { x: edge(Math.max(step, 1) - 0.5), y: bottom + 18, "text-anchor": "middle" }, step ? number(step) : "step");
  }

  // Steps that share a pixel are drawn as one, at their highest, so that no peak is lost.
  const stride = Math.ceil(1 / pitch);
  function outline(key, gaps) {
    let path = "", down = false;
    for (let index = 0; index < steps.length; index += stride) {
      const tokens = Math.max(...steps.slice(index, index + stride).map((step) => step[key]));
      const end = edge(Math.min(index + stride, steps.length));
      if (tokens || !gaps) path += down ? `V${y(tokens)}H${end}` : `M${edge(index)} ${y(tokens)}H${end}`;
      down = tokens > 0 || !gaps;
    }
    return path;
  }
  draw("path", { class: "area size", d: `${outline("tokens")}V${bottom}H${left}z` });
  draw("path", { class: "area cached", d: `${outline("cached")}V${bottom}H${left}z` });
  let labelled = -Infinity;
  for (const key of ["window", "high", "soft", "low"]) {
    draw("path", { class: key === "window" ? "window" : "water", d: outline(key, true) });
    if (!last[key]) continue;
    labelled = Math.max(y(last[key]) + 4, labelled + 11);
    draw("text", { x: right + 6, y: labelled }, key);
  }
  draw("path", { class: "trace size", d: outline("tokens") });

  const drawn = {};
  for (const { kind, step, sizes: [before, after], seq } of data.shrinks) {
    const x = edge(step);
    if (x - drawn[kind] < 8) continue;
    drawn[kind] = x;
    if (before) draw("path", { class: `drop ${kind}`, d: `M${x} ${y(before)}V${y(after)}m-3-5l3 5l3-5` });
    draw("path", { class: `sign ${kind}`, d: `M${x} ${top - 13}${SIGNS[kind]}`, "data-target": `#shrink-${seq}` });
  }
  cursor = draw("path", { class: "cursor" });
  pick(picked);
}

function pick(index) {
  picked = Math.min(Math.max(index, 0), steps.length - 1);
  const step = steps[picked], x = scale.left + (picked + 0.5) * scale.pitch;
  cursor.setAttribute("d", `M${x} ${scale.bottom}V${scale.y(step.tokens)}a3 3 0 1 1 .01 0`);
  const text = [
    `Step ${number(picked + 1)}: ${step.estimated ? "about " : ""}${number(step.tokens)} tokens`,
    step.window && `${Math.round((100 * step.tokens) / step.window)}% of the window`,
    step.cached && `${number(step.cached)} from cache`,
  ].filter(Boolean).join(", ");
  byId("readout").textContent = text;
  byId("command").textContent = step.asked ? `foldline context ${data.session} --at ${step.asked}` : "";
  chart.setAttribute("aria-valuenow", picked + 1);
  chart.setAttribute("aria-valuetext", text);
}

function startChart() {
  picked = steps.reduce((best, step, index) => (step.tokens > steps[best].tokens ? index : best), 0);
  drawChart();
  addEventListener("resize", drawChart);
  const point = (event) => pick(Math.floor((event.clientX - chart.getBoundingClientRect().x - scale.left) / scale.pitch));
  chart.onpointermove = chart.onpointerdown = point;
  chart.onclick = (event) => go(event.target.dataset.target ?? `#event-${steps[picked].seq}`);
  chart.onkeydown = (event) => {
    const leap = Math.ceil(steps.length / 20), all = steps.length;
    const move = { ArrowLeft: -1, ArrowRight: 1, PageDown: -leap, PageUp: leap, Home: -all, End: all }[event.key];
    if (move) pick(picked + move);
    else if (event.key === "Enter") go(`#event-${steps[picked].seq}`);
    else return;
    event.preventDefault();
  };
}

// The page

for (const shrink of data.shrinks) {
  for (const event of replacedBy(shrink)) {
    if (event.kind !== "control" && event.kind !== "fold") event.replacedBy = shrink;
  }
}
for (const seq of data.shrinks.findLast((shrink) => shrink.kind === "fold")?.kept ?? []) {
  events[seq - 1].replacedBy = undefined;
}
for (const time of document.querySelectorAll("time[data-at]")) time.textContent = when(Number(time.dataset.at));

for (const details of document.querySelectorAll(".shrink")) {
  details.addEventListener("toggle", () => {
    const shrink = data.shrinks[details.dataset.index], box = details.querySelector(".replaced");
    const kept = (event) => event.kind === "user" && shrink.kept.includes(event.seq);
    const tag = (event) => (kept(event) ? element("span", { className: "tag" }, "kept word for word") : "");
    if (box) showPaged(box, replacedBy(shrink), (event) => eventRow(event, null, tag(event)));
  }, { once: true });
}
document.querySelector(".shrink:not([hidden]):has(.line.fold)")?.setAttribute("open", "");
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
addEventListener("hashchange", () => go(location.hash));
addEventListener("click", (event) => {
  if (event.target.hash && event.target.hash === location.hash) go(location.hash); // No hashchange follows.
});

if (chart) startChart();
showLog();
go(location.hash);
