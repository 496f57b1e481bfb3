// Pages work without this. It keeps them current, and filters the matrix of a saved report.
const FOCUSABLE = "a, button, summary, [tabindex]";

// What the reader had opened, scrolled to or focused stays so.
function swap(old, fresh) {
  const all = (part, selector) => [...part.querySelectorAll(selector)];
  const keyOf = (fold) => fold.dataset.key ?? fold.firstElementChild.textContent;
  const wasOpen = new Map(all(old, "details").map((fold) => [keyOf(fold), fold.open]));
  for (const fold of all(fresh, "details")) fold.open = wasOpen.get(keyOf(fold)) ?? fold.open;
  keepMark(old, fresh);
  if (old.innerHTML === fresh.innerHTML) return;
  keepTicks(all(old, "[type=checkbox]"), fresh);
  const nameOf = (element) => element.ariaLabel ?? element.outerHTML;
  const focused = old.contains(document.activeElement) && nameOf(document.activeElement);
  const scrolled = all(old, ".scroll").map((each) => each.scrollLeft);
  old.replaceWith(fresh);
  all(fresh, ".scroll").forEach((each, index) => (each.scrollLeft = scrolled[index] ?? 0));
  all(fresh, FOCUSABLE).find((each) => nameOf(each) === focused)?.focus({ preventScroll: true });
}

// The row that a link led to stays marked. `:target` alone never matches its replacement.
function keepMark(old, fresh) {
  const marked = document.querySelector(":target") ?? old.querySelector(".marked");
  if (!marked) return;
  for (const part of [old, fresh]) {
    part.querySelector(`#${CSS.escape(marked.id)}`)?.classList.add("marked");
  }
}

// A ticked target stays even if its device has gone, so that no job goes to another unnoticed.
function keepTicks(boxes, fresh) {
  if (!boxes.length) return;
  const offered = new Map([...fresh.querySelectorAll("[type=checkbox]")].map((b) => [b.value, b]));
  for (const box of offered.values()) box.checked = false;
  for (const box of boxes.filter((each) => each.checked)) {
    if (offered.has(box.value)) offered.get(box.value).checked = true;
    else fresh.append(box.parentElement);
  }
}

async function refresh() {
  const began = Date.now();
  const offline = document.getElementById("offline");
  try {
    if (!document.hidden) {
      const reply = await fetch(location.href, { headers: { Accept: "text/html" } });
      if (reply.redirected) return location.reload();
      if (!reply.ok) throw new Error(reply.statusText);
      const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
      for (const part of fresh.querySelectorAll("[data-part]")) {
        swap(document.getElementById(part.id), part);
      }
      document.title = fresh.title;
      offline.hidden = true;
      if (!fresh.body.hasAttribute("data-live")) return;
    }
  } catch {
    offline.hidden = false;
  }
  setTimeout(refresh, Math.max(1500, 10 * (Date.now() - began)));
}
if (document.body.hasAttribute("data-live")) setTimeout(refresh, 1000);

// The second click of two must not press the button that the next page has in the same place.
const DOUBLE_CLICK = 800;
const untilNextClick = () => Number(sessionStorage.lastSent ?? 0) + DOUBLE_CLICK - Date.now();
const actions = [...document.querySelectorAll("main form[method=post] button")];
if (actions.length && untilNextClick() > 0) {
  for (const button of actions) button.disabled = true;
  setTimeout(() => actions.forEach((button) => (button.disabled = false)), untilNextClick());
}

// A refusal appears within the form, since a new page would forget the files that were chosen.
async function sendInPlace(form, button) {
  const alert = form.querySelector("[role=alert]");
  button.disabled = alert.hidden = true;
  try {
    const options = { method: "POST", body: new FormData(form), headers: { Accept: "text/html" } };
    const reply = await fetch(form.action, options);
    if (reply.redirected) return location.assign(reply.url);
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    alert.replaceChildren(...fresh.querySelector("[role=alert]").childNodes);
  } catch {
    alert.textContent = "The server did not take that. Check the files' sizes, and try again.";
  } finally {
    button.disabled = false;
  }
  alert.hidden = false;
}

let lastSent = 0;
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  if (form.hasAttribute("data-in-place")) {
    event.preventDefault();
    sendInPlace(form, form.querySelector("button"));
  } else if (Date.now() - lastSent < DOUBLE_CLICK) event.preventDefault();
  else if (form.querySelector("[name=proof]")) sessionStorage.lastSent = lastSent = Date.now();
});

document.getElementById("sieve")?.addEventListener("input", (event) => {
  const fields = [...event.currentTarget.querySelectorAll("input, select")];
  const wanted = fields.flatMap((field) => field.value.toLowerCase().split(/\s+/));
  for (const row of document.querySelectorAll("#matrix tbody tr")) {
    const results = row.dataset.words.split("\n");
    row.hidden = !results.some((words) => wanted.every((word) => words.includes(word)));
  }
});
