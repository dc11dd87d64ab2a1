// The user's own feedback on a session's runs.

import { all, at, get, post, send } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { editor } from "../lib/editor.js";
import { toast } from "../lib/states.js";
import { field, iconButton } from "../lib/widgets.js";

export class Ratings {
  #given = new Map();

  constructor(sessionId, user) {
    this.sessionId = sessionId;
    this.user = user;
  }

  async read() {
    for (const feedback of await all("/feedback", { session_id: this.sessionId }))
      if (feedback.user === this.user) this.#given.set(feedback.run_id, feedback);
  }

  controls({ run_id: runId }) {
    const given = () => this.#given.get(runId) ?? {};
    const change = async (changes) => (await this.#save(runId, changes), show());
    const thumb = (name, label, rating) =>
      iconButton(name, label, () => change({ rating: given().rating === rating ? null : rating }));
    const [good, bad] = [thumb("good", "Good answer", 5), thumb("bad", "Bad answer", 1)];
    const correct = iconButton("edit", "Correct the answer", async () => {
      const { output } = await get(at`/runs/${runId}`);
      const answer = editor(given().correction ?? output, "The right answer");
      const comment = h("input", { value: given().comment });
      ask("Correct the answer", [field("The right answer", answer), field("Comment", comment)], "Save", async () => {
        await change({
          comment: comment.value.trim() || null,
          ...(answer.isChanged() && { correction: answer.read() || null }),
        });
        toast("Saved");
      });
    });
    function show() {
      good.ariaPressed = given().rating >= 4;
      bad.ariaPressed = (given().rating ?? 3) <= 2;
      correct.ariaPressed = Boolean(given().correction ?? given().comment);
    }
    show();
    return h("span.ratings", good, bad, correct);
  }

  async #save(runId, changes) {
    const { id, rating, comment, correction } = { ...this.#given.get(runId), ...changes };
    if (rating ?? comment ?? correction)
      return this.#given.set(runId, await post("/feedback", { run_id: runId, ...changes }));
    if (id) await send("DELETE", at`/feedback/${id}`);
    this.#given.delete(runId);
  }
}
