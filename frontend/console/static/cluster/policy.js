// The router's policy, in the masthead.

import { get } from "../shared/api.js";
import { byId, html, render } from "../shared/dom.js";

const fact = (name, value) => html("span", `${name} `, html("b", value));

export async function refreshPolicy() {
  try {
    const { mode, disaggregation } = await get("admin/router");
    render(byId("policy"), fact("routing", mode), fact("disaggregation", disaggregation));
  } catch (error) {
    // Blame the router only if the frontend itself still answers.
    const cluster = await get("admin/cluster").catch(() => null);
    if (cluster && (error.status === 503 || cluster.missing.includes("router"))) {
      render(byId("policy"), html("span.bad", "router unavailable"));
    }
  }
}

/** Without the frontend, nothing is known of the router. */
export const withdrawRouterWarning = () => byId("policy").querySelector(".bad")?.remove();
