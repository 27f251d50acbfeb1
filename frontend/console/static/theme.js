// The light or dark theme, which follows the system until the user picks one. This is not a
// module, because it has to run before the first paint.

{
  const KEY = "baton.theme";
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
  const systemTheme = () => (systemIsDark.matches ? "dark" : "light");
  const root = document.documentElement;

  let chosen = null;
  try {
    chosen = localStorage.getItem(KEY);
  } catch {
    // Storage is blocked, so a choice lasts as long as the page.
  }

  const apply = () => {
    root.dataset.theme = chosen ?? systemTheme();
    const isDark = root.dataset.theme === "dark";
    root.classList.toggle("dark-mode", isDark); // Swagger UI's styles go by this.
    document.getElementById("theme")?.setAttribute("aria-pressed", isDark);
  };

  const toggle = () => {
    const theme = root.dataset.theme === "dark" ? "light" : "dark";
    chosen = theme === systemTheme() ? null : theme; // Going back follows the system again.
    apply();
    try {
      if (chosen) localStorage.setItem(KEY, chosen);
      else localStorage.removeItem(KEY);
    } catch {
      // Storage is blocked.
    }
  };

  apply();
  systemIsDark.addEventListener("change", apply);
  addEventListener("DOMContentLoaded", () => {
    apply();
    document.getElementById("theme").addEventListener("click", toggle);
  });
}
