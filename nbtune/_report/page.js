"use strict";
// Draws the data of content.py. Sections are built when opened and long lists come a page at a
// time, so the page is as quick with thousands of races as with three.

const byId = (id) => document.getElementById(id);
const kernels = JSON.parse(byId("data").textContent);
const OPEN_UP_TO = 6; // This many races or fewer are shown open.
const LONGEST_BAR = 5; // In winner's times. One very slow config must not flatten the rest.
const CHECKS = {
  off: "outputs not checked",
  configs: "outputs checked against each other",
  reference: "outputs checked against a reference",
};

const whole = (number) => number?.toLocaleString("en-US") ?? "";
const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const times = (ratio) => (ratio == null ? "" : `${ratio.toFixed(ratio < 100 ? 2 : 0)}\u00d7`);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const most = (items, value) => items.reduce((top, item) => Math.max(top, value(item) ?? 0), 0);

function unpack(fields) {
  const [config, registers, spills, shared, note, stage, tried, ...timing] = fields;
  const [time, relative, spread, samples, gflops, gbytes] = timing;
  return {
    config, registers, spills, shared, note, stage, tried,
    time, relative, spread, samples, gflops, gbytes,
  };
}

// `h("td.number", "12")`. Strings become text nodes: nothing is ever parsed as HTML.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat().filter(Boolean));
  return element;
}

function fold(selector, summary, body, open) {
  const details = h(selector, h("summary", summary));
  const fill = () => details.open && details.children.length === 1 && details.append(body());
  details.addEventListener("toggle", fill);
  details.open = open;
  fill();
  return details;
}

// Fills `parent` with the first `size` items, and returns the button that adds more.
function paged(parent, items, size, draw) {
  const button = h("button");
  let shown = 0;
  const more = (step) => {
    parent.append(...items.slice(shown, (shown += step)).map(draw));
    button.textContent = `Show more (${whole(items.length - shown)} left)`;
    button.hidden = shown >= items.length;
  };
  button.addEventListener("click", () => more(Math.max(shown, 100)));
  more(size);
  return button;
}

function table(headings, items, size, draw) {
  const body = h("tbody");
  const button = paged(body, items, size, draw);
  return h("div", h("table", h("thead", h("tr", headings)), body), button);
}

function bar(length, scale, spread = 0) {
  const percent = (value) => `${Math.min(Math.max((100 * value) / scale, 0), 100)}%`;
  const fill = h(length > scale ? "div.fill.cut" : "div.fill");
  fill.style.width = percent(length);
  const track = h("div.track", fill);
  if (spread && length <= scale) {
    const whisker = track.appendChild(h("div.whisker"));
    whisker.style.left = percent(length * (1 - spread / 2));
    whisker.style.right = percent(scale - length * (1 + spread / 2));
  }
  return track;
}

const COLUMNS = [
  ["Time", (r) => r.time],
  ["Spread", (r) => (r.spread ? `${(100 * r.spread).toFixed(1)}%` : "")],
  ["vs winner", (r) => times(r.relative)],
  ["Samples", (r) => (r.samples ? whole(r.samples) : "")],
  ["GFLOP/s", (r) => r.gflops],
  ["GB/s", (r) => r.gbytes],
  ["Registers", (r) => whole(r.registers)],
  ["Spills", (r) => (r.spills ? h("span.warn", `${whole(r.spills)} B`) : whole(r.spills))],
  ["Shared", (r) => (r.shared ? `${whole(r.shared)} B` : "")],
];

function drawResults(kernel, race) {
  const results = race.results.map(unpack);
  const columns = COLUMNS.filter(([, cell]) => results.some((r) => r.time && cell(r)));
  const scale = Math.min(most(results, (r) => r.relative * (1 + r.spread / 2) || 0), LONGEST_BAR);
  const headings = [h("th", "Config"), h("th"), ...columns.map(([name]) => h("th.number", name))];
  return table(headings, results, 30, (result) => {
    const best = result === results[race.winner];
    const label = h(best ? "code.win" : "code", kernel.configs[result.config]);
    if (!result.time) {
      const reason = h("div", h("b", `${result.stage}: `), result.note);
      const cell = h(result.tried ? "td.reason.bad" : "td.reason.soft", reason);
      cell.colSpan = columns.length + 1;
      return h("tr", h("td", label), cell);
    }
    return h(
      best ? "tr.best" : "tr",
      h("td", label, result.note && [" ", h("span.chip.soft", result.note)]),
      h("td", bar(result.relative, scale, result.spread)),
      columns.map(([, cell]) => h("td.number", cell(result))),
    );
  });
}

const noWinner = (race) => (race.results.length ? "no config works" : "not tuned yet");

// The user's own lines stand between backticks.
const drawSentence = (sentence) =>
  h("li", sentence.split("`").map((part, index) => (index % 2 ? h("code", part) : part)));

function drawRace(kernel, race, open) {
  const winner = race.winner === null ? null : unpack(race.results[race.winner]);
  const bandwidth = winner?.gbytes && `${winner.gbytes} GB/s`;
  const rate = winner?.gflops ? `${winner.gflops} GFLOP/s` : bandwidth;
  const types = kernel.typesDiffer && h("div.soft", race.types);
  const hint = race.advice.length && h("span.chip.warn", "advice");
  const summary = [
    h("div", h("code", race.key || "(no key)"), hint && [" ", hint], types),
    winner ? h("code", kernel.configs[winner.config]) : h("span.bad", noWinner(race)),
    h("span.number", winner?.time),
    h("span.number", rate),
    h("b.number", times(race.gain)),
  ];
  const body = () => {
    const tuned = new Date(race.tuned * 1000);
    const date = tuned.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
    const facts = [!types && race.types, `tuned ${date}`, CHECKS[race.check]];
    const effects = race.effects.map(([name, effect]) => h("span.chip", `${name} ${times(effect)}`));
    return h(
      "div",
      h("p.soft", facts.filter(Boolean).join(" \u00b7 ")),
      kernel.races.length > 1 && effects.length && h("p.soft", "What mattered here: ", effects),
      race.advice.length && h("ul.advice", race.advice.map(drawSentence)),
      race.results.length && drawResults(kernel, race),
    );
  };
  return fold("details.race", summary, body, open);
}

function drawParameters({ parameters }) {
  if (!parameters.length) return null;
  const scale = Math.max(Math.log(parameters[0][1]), Math.log(1.5));
  const headings = [h("th", "Parameter"), h("th"), h("th.number", "Cost"), h("th", "By value")];
  const chip = ([value, cost], index) =>
    h("span.chip", h(index ? "code" : "code.win", value), ":\u00a0", h("span.soft", times(cost)));
  return h(
    "section",
    h("h3", "Which parameters mattered"),
    h("p.soft", "What the worst value costs, with the other parameters at their best for it."),
    table(headings, parameters, 8, ([name, effect, values]) =>
      h(
        "tr",
        h("td", h("code.name", name)),
        h("td", bar(Math.log(effect), scale)),
        h("td.number", h("b", times(effect))),
        h("td", values.slice(0, 12).map(chip), values.length > 12 && "\u2026"),
      ),
    ),
  );
}

function drawLosers({ losers, configs, races }) {
  if (!losers.length) return null;
  const advice =
    races.length < 3
      ? `Only ${count(races.length, "key")} tuned here: try the sizes you use before deleting them.`
      : "They can be deleted: no key in this report, on any device, would get slower.";
  const headings = [h("th", "Config"), h("th.number", "Races lost"), h("th.number", "At best")];
  return h(
    "section",
    h("h3", `Configs that never win: ${whole(losers.length)} of ${whole(configs.length)}`),
    h("p.soft", advice),
    table(headings, losers, 5, ([label, lost, closest]) =>
      h(
        "tr",
        h("td", h("code", label)),
        h("td.number", whole(lost)),
        h("td.number", closest ? `${times(closest)} the winner` : h("span.bad", "always fails")),
      ),
    ),
  );
}

function drawKernel({ kernel, races }, open, openRaces) {
  const origin = [kernel.device, kernel.module, `checksum ${kernel.checksum}`].filter(Boolean);
  const part = races.length < kernel.races.length ? `${whole(races.length)} of ` : "";
  const summary = [
    h(
      "div",
      h("h2", kernel.name),
      kernel.superseded && h("span.chip.warn", "superseded"),
      h("p.soft", origin.join(" \u00b7 ")),
    ),
    h("span.number.soft", count(kernel.configs.length, "config")),
    h("span.number.soft", part + count(kernel.races.length, "key")),
    kernel.gain
      ? h("span.number", h("b", times(kernel.gain)), h("span.soft", " gain"))
      : h("span.number.bad", "no winner"),
  ];
  const body = () => {
    const numbers = ["Time", "Rate", "Gain"].map((name) => h("span.number", name));
    const list = h("div.races", h("div.head", h("span", "Key"), h("span", "Winner"), numbers));
    const opened = openRaces || races.length === 1;
    const button = paged(list, races, 25, (race) => drawRace(kernel, race, opened));
    const panels = h("div.panels", drawParameters(kernel), drawLosers(kernel));
    return h("div", panels.children.length && panels, h("div.scroll", list), button);
  };
  return fold("details.kernel", summary, body, open);
}

function search(query, order) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const found = kernels
    .map((kernel) => {
      const fits = (race) => words.every((w) => race.text.includes(w) || kernel.text.includes(w));
      return { kernel, races: kernel.races.filter(fits) };
    })
    .filter(({ races }) => races.length);
  if (order === "name") return found;
  const field = order === "gain" ? "gain" : "ms";
  for (const { races } of found) races.sort((a, b) => b[field] - a[field]);
  const rank = ({ kernel, races }) => (order === "gain" ? kernel.gain : races[0].ms);
  return found.sort((a, b) => rank(b) - rank(a));
}

function draw() {
  const found = search(byId("search").value, byId("order").value);
  const shown = sum(found, ({ races }) => races.length);
  const few = shown <= OPEN_UP_TO;
  const list = h("div");
  const button = paged(list, found, 100, (item) => drawKernel(item, few || found.length === 1, few));
  byId("kernels").replaceChildren(shown ? list : h("p.empty", "Nothing matches."), button);
  const part = shown < allRaces.length ? `${whole(shown)} of ` : "";
  byId("found").textContent = part + count(allRaces.length, "race");
}

function drawTotals() {
  const gains = allRaces.map((race) => race.gain).filter(Boolean);
  const results = allRaces.flatMap((race) => race.results);
  const outcomes = results.map(unpack).filter((result) => result.tried);
  const totals = {
    Kernels: whole(new Set(kernels.map((kernel) => `${kernel.module} ${kernel.name}`)).size),
    Devices: whole(new Set(kernels.map((kernel) => kernel.device)).size),
    Races: whole(allRaces.length),
    "Configs timed": whole(sum(outcomes, (result) => Number(Boolean(result.time)))),
    "Configs failed": whole(sum(outcomes, (result) => Number(!result.time))),
    "Gain over the median": times(Math.exp(sum(gains, Math.log) / gains.length) || null),
  };
  for (const [name, value] of Object.entries(totals)) {
    byId("totals").append(h("div", h("dt", name), h("dd", value || "none")));
  }
}

const allRaces = kernels.flatMap((kernel) => kernel.races);
for (const kernel of kernels) {
  const state = kernel.superseded ? "superseded" : "";
  kernel.text = [kernel.name, kernel.module, kernel.device, state].join(" ").toLowerCase();
  kernel.typesDiffer = kernel.races.some((race) => race.types !== kernel.races[0].types);
  for (const race of kernel.races) {
    const winner = kernel.configs[race.results[race.winner]?.[0]] ?? noWinner(race);
    race.text = [race.key, race.types, winner, ...race.advice].join(" ").toLowerCase();
  }
}
drawTotals();
draw();
byId("search").addEventListener("input", draw);
byId("order").addEventListener("change", draw);
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").focus();
  }
});
