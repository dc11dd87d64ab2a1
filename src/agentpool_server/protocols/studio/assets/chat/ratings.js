// The user's own feedback on a session's runs.

import { get, getAll, post, send, url } from "../lib/api.js";
import { openDialog } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { editor } from "../lib/editor.js";
import { toast } from "../lib/states.js";
import { field, iconButton } from "../lib/widgets.js";

export class Ratings {
  #feedback = new Map();

  constructor(sessionId, user) {
    this.sessionId = sessionId;
    this.user = user;
  }

  async read() {
    for (const entry of await getAll("/feedback", { session_id: this.sessionId }))
      if (entry.user === this.user) this.#feedback.set(entry.run_id, entry);
  }

  controls({ run_id: runId }) {
    const feedback = () => this.#feedback.get(runId) ?? {};
    const change = async (changes) => (await this.#save(runId, changes), show());
    const thumb = (name, label, rating) =>
      iconButton(name, label, () => change({ rating: feedback().rating === rating ? null : rating }));
    const [good, bad] = [thumb("good", "Good answer", 5), thumb("bad", "Bad answer", 1)];
    const correct = iconButton("edit", "Correct the answer", async () => {
      const { output } = await get(url`/runs/${runId}`);
      const answer = editor(feedback().correction ?? output, "The right answer");
      const comment = h("input", { value: feedback().comment });
      openDialog(
        "Correct the answer",
        [field("The right answer", answer), field("Comment", comment)],
        "Save",
        async () => {
          await change({
            comment: comment.value.trim() || null,
            ...(answer.isChanged() && { correction: answer.read() || null }),
          });
          toast("Saved");
        },
      );
    });
    function show() {
      good.ariaPressed = feedback().rating >= 4;
      bad.ariaPressed = (feedback().rating ?? 3) <= 2;
      correct.ariaPressed = Boolean(feedback().correction ?? feedback().comment);
    }
    show();
    return h("span.ratings", good, bad, correct);
  }

  async #save(runId, changes) {
    const { id, rating, comment, correction } = { ...this.#feedback.get(runId), ...changes };
    if (rating ?? comment ?? correction)
      return this.#feedback.set(runId, await post("/feedback", { run_id: runId, ...changes }));
    if (id) await send("DELETE", url`/feedback/${id}`);
    this.#feedback.delete(runId);
  }
}
