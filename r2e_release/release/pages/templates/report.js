// Text from tasks only ever goes into text nodes.
"use strict";
const PAGE = 50;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const tasks = data.tasks.map((row, index) => {
  const task = { repository: "(none)", reason: "", level: "", detail: "", findings: {}, images: [], trials: [], ...row, index };
  task.seconds = task.trials.reduce((sum, trial) => sum + trial[4], 0);
  task.words = [task.id, task.repository, task.reason, task.detail, ...Object.entries(task.findings).flat()]
    .join("\n")
    .toLowerCase();
  return task;
});
const filters = {
  search: (task, text) => text.toLowerCase().split(/\s+/).every((word) => task.words.includes(word)),
  decision: (task, value) => task.decision === value,
  reason: (task, value) => task.reason === value,
  finding: (task, value) => value in task.findings,
  level: (task, value) => task.level === value,
  repository: (task, value) => task.repository === value,
  image: (task, value) => task.images.includes(value),
  cause: (task, value) => task.cause === Number(value),
};
const orders = { index: (a, b) => a.index - b.index, seconds: (a, b) => b.seconds - a.seconds };
const colours = { retained: "good", excluded: "bad", "not-selected": "muted" };
let shown = tasks;
let order = "index";
let first = 0;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function rewards(task, arm) {
  const trials = task.trials.filter((trial) => [arm, `sealed-${arm}`].includes(trial[0]));
  return [...new Set(trials.map((trial) => trial[3]))].join(", ");
}

function story(task) {
  const cell = element("td", "");
  cell.colSpan = 8;
  if (task.detail) cell.append(element("p", "text", task.detail));
  for (const [name, detail] of Object.entries(task.findings)) {
    cell.append(element("p", "text", element("b", "warn", name), " ", detail));
  }
  if (task.tests) cell.append(element("p", "text", `Tests: ${task.tests[0]} fail to pass, ${task.tests[1]} pass to pass`));
  for (const [arm, attempt, where, result, seconds] of task.trials) {
    const outcome = typeof result === "number" ? `reward ${result}` : result;
    cell.append(element("div", "muted", `${arm}, attempt ${attempt}, on ${where}: ${outcome} in ${seconds} s`));
  }
  if ("log" in task) cell.append(element("pre", "", data.logs[task.log]));
  if (!cell.hasChildNodes()) cell.append(element("p", "muted", "No trial was run."));
  return element("tr", "opened", cell);
}

function taskRow(task) {
  const name = element("button", "link", task.id);
  const row = element(
    "tr",
    "",
    element("td", "", name),
    element("td", "text", task.repository),
    element("td", `code ${colours[task.decision]}`, task.decision),
    element("td", "code", task.level),
    element("td", task.reason ? "" : "warn", task.reason || Object.keys(task.findings).join(", ")),
    element("td", "number", rewards(task, "oracle")),
    element("td", "number", rewards(task, "nop")),
    element("td", "number", task.trials.length ? `${task.seconds.toFixed(1)} s` : ""),
  );
  name.ariaExpanded = "false";
  name.onclick = () => {
    const open = name.ariaExpanded === "true";
    if (open) row.nextSibling.remove();
    else row.after(story(task));
    name.ariaExpanded = String(!open);
  };
  return row;
}

function draw(from) {
  first = from;
  const page = shown.slice(first, first + PAGE);
  const [start, end, all] = [first + 1, first + page.length, shown.length].map((n) => n.toLocaleString("en"));
  const scope = byId("cause").value ? " with the chosen cause" : "";
  byId("rows").replaceChildren(...page.map(taskRow));
  byId("count").textContent = page.length ? `Tasks ${start} to ${end} of ${all}${scope}` : "No task matches.";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE >= shown.length;
}

function update() {
  const active = Object.entries(filters).map(([id, test]) => [test, byId(id).value]).filter(([, value]) => value);
  shown = tasks.filter((task) => active.every(([test, value]) => test(task, value))).sort(orders[order]);
  byId("reset").disabled = active.length === 0;
  draw(0);
}

function showOnly(filter, value) {
  for (const id in filters) byId(id).value = id === filter ? value : "";
  update();
}

for (const id in filters) byId(id).addEventListener(id === "search" ? "input" : "change", update);
for (const link of document.querySelectorAll("[data-filter]")) {
  link.onclick = () => {
    showOnly(link.dataset.filter, link.dataset.value);
    byId("tasks").scrollIntoView();
  };
}
for (const heading of document.querySelectorAll("[data-sort]")) {
  heading.onclick = () => {
    order = heading.dataset.sort;
    update();
  };
}
byId("reset").onclick = () => showOnly();
byId("previous").onclick = () => draw(first - PAGE);
byId("next").onclick = () => draw(first + PAGE);
update();
