// Pages work without this. It keeps them current, and filters the matrix of a saved report.
async function refresh() {
  const began = Date.now();
  const offline = document.getElementById("offline");
  try {
    if (!document.hidden) {
      const reply = await fetch(location.href, { headers: { Accept: "text/html" } });
      if (reply.redirected) return location.reload();
      if (!reply.ok) throw new Error(reply.statusText);
      const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
      const isLast = !fresh.body.hasAttribute("data-live");
      for (const part of fresh.querySelectorAll("[data-part]")) {
        const old = document.getElementById(part.id);
        const isInUse = old.contains(document.activeElement) || old.querySelector("details[open]");
        if (old.innerHTML !== part.innerHTML && (isLast || !isInUse)) old.replaceWith(part);
      }
      document.title = fresh.title;
      offline.hidden = true;
      if (isLast) return;
    }
  } catch {
    offline.hidden = false;
  }
  setTimeout(refresh, Math.max(1500, 10 * (Date.now() - began)));
}
if (document.body.hasAttribute("data-live")) setTimeout(refresh, 1000);

document.getElementById("sieve")?.addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  for (const row of document.querySelectorAll("#matrix tbody tr")) {
    row.hidden = !row.textContent.toLowerCase().includes(wanted);
  }
});
