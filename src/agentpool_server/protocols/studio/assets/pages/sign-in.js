import { signIn } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { form } from "../lib/states.js";
import { field } from "../lib/widgets.js";

export function signInPage() {
  document.title = "Sign in · Studio";
  const credential = h("input", {
    type: "password",
    autocomplete: "current-password",
    required: true,
    autofocus: true,
  });
  const submit = async () => {
    await signIn(credential.value.trim());
    location.reload();
  };
  return h(
    "main.sign-in",
    form(
      "form.card.stack",
      submit,
      h("img", { src: "assets/icon.svg", alt: "" }),
      h("h1", "Sign in to Studio"),
      field("API key or token", credential, "The same one that you would give to any other client."),
      h("button.button.primary", { type: "submit" }, "Sign in"),
    ),
  );
}
