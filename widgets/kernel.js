/** A view's line to Python: its traits, and questions that Python answers. */

/**
 * @typedef {object} Model what anywidget provides
 * @property {(name: string) => any} get
 * @property {(name: string, value: unknown) => void} set
 * @property {() => void} save_changes
 * @property {(event: string, listener: (...details: any[]) => void) => void} on
 * @property {(event: string, listener: (...details: any[]) => void) => void} off
 * @property {(message: unknown) => void} send
 */

export class Kernel {
  /** @type {Map<string, (answer: any) => void>} */
  #waiting = new Map();
  /** @type {(() => void)[]} */
  #cleanups = [];
  #model;
  /** Told whether Python can be reached, when that may have changed. @type {(is: boolean) => void} */
  onConnection = () => {};

  /** @param {Model} model */
  constructor(model) {
    this.#model = model;
    this.#listen("msg:custom", ({ id, answer }, buffers) => {
      if (answer !== null)
        this.#waiting.get(id)?.(buffers?.length ? { ...answer, buffers } : answer);
      this.#waiting.delete(id);
    });
    // Jupyter says only that the connection changed, as on a restart. An answer shows which way.
    this.#listen("comm_live_update", () => {
      this.onConnection(false);
      this.ask("ping").then(this.onConnection);
    });
  }

  /** @param {string} name */
  get(name) {
    return this.#model.get(name);
  }

  /** The time index in each loop, outermost first. @returns {number[]} */
  get steps() {
    return [this.get("step") ?? 0, ...(this.get("inner_steps") ?? [])];
  }

  /** @param {Record<string, unknown>} traits */
  set(traits) {
    for (const [name, value] of Object.entries(traits)) this.#model.set(name, value);
    this.#send(() => this.#model.save_changes());
  }

  /** Call `listener` now, and whenever one of the traits changes.
   * @param {string[]} names
   * @param {() => unknown} listener
   */
  watch(names, listener) {
    for (const name of names) this.#listen(`change:${name}`, listener);
    listener();
  }

  /** Call the view's `_answer_<question>`. If that fails, the error shows and this never resolves.
   * @param {string} question
   * @param {...unknown} details
   * @returns {Promise<any>}
   */
  ask(question, ...details) {
    const id = Math.random().toString(36); // two views of one model hear each other's answers
    return new Promise((resolve) => {
      this.#waiting.set(id, resolve);
      this.#send(() => this.#model.send({ id, question, details }));
    });
  }

  /** An asker that has one question on its way at most, and skips those that are out of date.
   * @param {string} question
   * @param {(answer: any) => void} use
   */
  latest(question, use) {
    let [next, sentAt] = /** @type {[unknown[] | null, number]} */ ([null, 0]);
    /** @param {...unknown} details */
    const asker = async (...details) => {
      if (sentAt && Date.now() - sentAt < 1000) return void (next = details);
      [next, sentAt] = [null, Date.now()];
      use(await this.ask(question, ...details));
      sentAt = 0;
      if (next) asker(.../** @type {unknown[]} */ (next));
    };
    return asker;
  }

  /** @param {() => void} cleanup runs when the view is removed */
  onClose(cleanup) {
    this.#cleanups.push(cleanup);
  }

  close() {
    for (const cleanup of this.#cleanups.splice(0)) cleanup();
    this.#waiting.clear();
    this.onConnection = Boolean; // a function that holds none of the page
  }

  /** @param {() => void} send throws once the kernel has been shut down */
  #send(send) {
    try {
      send();
    } catch {
      this.onConnection(false);
    }
  }

  /** @param {string} event @param {(...details: any[]) => void} listener */
  #listen(event, listener) {
    this.#model.on(event, listener);
    this.onClose(() => this.#model.off(event, listener));
  }
}
