// The API reference at /docs: every route of openapi.json, with its fields and a form that calls it.

import { getJson } from "./api.js";
import { element, lazyDetails } from "./dom.js";
import { requestForm } from "./request_form.js";
import { SchemaView } from "./schema_view.js";

// An example body gets the first field of each group that its route has, whether or not it is required.
const EXAMPLE_FIELDS = [
  { input: "Hello", messages: [{ role: "user", content: "Hello" }], prompt: "Once upon a time" },
  { query: "What bends light?", queries: "What bends light?" },
  { max_tokens: 64, max_output_tokens: 64 },
];

function route(method, path, operation, schemas, model) {
  const summary = [
    element(`span.badge.${method === "GET" ? "good" : "warning"}`, {}, method),
    element("code.name", {}, path),
    element("span.muted", {}, operation.description),
  ];
  return lazyDetails("details.route", summary, () => {
    const body = jsonSchemaOf(operation.requestBody);
    const responses = Object.entries(operation.responses).map((each) => response(...each, schemas));
    return element(
      "div",
      {},
      element("h3", {}, "Try it"),
      requestForm(method, path, body && exampleBody(body, schemas, model)),
      body && element("h3", {}, "Request fields"),
      body && schemas.fields(body),
      element("h3", {}, "Responses"),
      element("ul.fields", {}, ...responses),
    );
  });
}

function response(status, details, schemas) {
  const schema = jsonSchemaOf(details);
  const summary = [element("code.name", {}, status), element("span.muted", {}, details.description)];
  if (!schema) return element("li", {}, element("div.field", {}, ...summary));
  return element("li", {}, lazyDetails("details", summary, () => schemas.fields(schema)));
}

function exampleBody(schema, schemas, model) {
  const names = schemas.fieldNames(schema);
  const firstPresent = (group) => Object.entries(group).find(([name]) => names.includes(name));
  const chosen = [{ model }, ...EXAMPLE_FIELDS].map(firstPresent).filter(Boolean);
  const body = { ...schemas.example(schema), ...Object.fromEntries(chosen) };
  return body.query || body.queries ? { ...body, documents: ["Bread rises.", "A prism refracts it."] } : body;
}

function jsonSchemaOf(message) {
  return message?.content?.["application/json"]?.schema;
}

const about = document.getElementById("about");
try {
  const openapi = await getJson("openapi.json");
  const model = (await getJson("v1/models")).data[0].id;
  const schemas = new SchemaView(openapi);
  for (const [path, operations] of Object.entries(openapi.paths)) {
    for (const [method, operation] of Object.entries(operations)) {
      document.getElementById("routes").append(route(method.toUpperCase(), path, operation, schemas, model));
    }
  }
  about.textContent = `The routes of Tercet ${openapi.info.version}, from this cell's openapi.json.`;
} catch (error) {
  about.className = "error";
  about.textContent = error.message;
}
