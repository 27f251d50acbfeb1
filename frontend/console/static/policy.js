// The router's policy, in the masthead.

import { get } from "./api.js";
import { byId, html, render } from "./dom.js";

const fact = (name, value) => html("span", `${name} `, html("b", value));

export async function refreshPolicy() {
  try {
    const { mode, disaggregation } = await get("admin/router");
    render(byId("policy"), fact("routing", mode), fact("disaggregation", disaggregation));
  } catch (error) {
    // Only a frontend that answers afterwards shows that the fault was the router's.
    const cluster = await get("admin/cluster").catch(() => null);
    if (cluster && (error.status === 503 || cluster.missing.includes("router"))) {
      render(byId("policy"), html("span.bad", "router unavailable"));
    }
  }
}

/** Without the frontend, nothing is known of the router. */
export const withdrawRouterWarning = () => byId("policy").querySelector(".bad")?.remove();
