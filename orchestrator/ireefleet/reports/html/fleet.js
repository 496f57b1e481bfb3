// Pages work without this. It keeps them current, and filters the matrix of a saved report.
const FOCUSABLE = "a, button, summary, [tabindex]";

// What the reader had opened, scrolled to or focused stays so.
function swap(old, fresh) {
  const all = (part, selector) => [...part.querySelectorAll(selector)];
  const folds = all(fresh, "details");
  all(old, "details").forEach((fold, index) => folds[index]?.toggleAttribute("open", fold.open));
  if (old.innerHTML === fresh.innerHTML) return;
  const nameOf = (element) => element.ariaLabel ?? element.outerHTML;
  const focused = old.contains(document.activeElement) && nameOf(document.activeElement);
  const scrolled = all(old, ".scroll").map((each) => each.scrollLeft);
  old.replaceWith(fresh);
  all(fresh, ".scroll").forEach((each, index) => (each.scrollLeft = scrolled[index] ?? 0));
  all(fresh, FOCUSABLE).find((each) => nameOf(each) === focused)?.focus({ preventScroll: true });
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

// The server also takes a repeated form for the first. This spares it the second upload.
let lastSent = 0;
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (Date.now() - lastSent < 800) event.preventDefault();
  else lastSent = Date.now();
});

document.getElementById("sieve")?.addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  for (const row of document.querySelectorAll("#matrix tbody tr")) {
    row.hidden = !row.textContent.toLowerCase().includes(wanted);
  }
});
