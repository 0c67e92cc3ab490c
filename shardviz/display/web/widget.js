// The widget around canvas.js. plotly.js is 5 MB, so it is no part of any widget's state: a page
// asks the kernel for it once, and all views share it.

const ASK_AGAIN_MS = 15000; // the kernel that was asked may have gone since

function loadPlotly(model) {
  const shared = (globalThis.shardvizPlotly ??= { asked: -Infinity });
  shared.promise ??= new Promise((resolve) => (shared.resolve = resolve));
  model.on("msg:custom", (message, buffers) => {
    if (message !== "plotly" || shared.loaded) return;
    shared.loaded = true;
    // Run as a CommonJS module, so that it leaves any other plotly on the page alone.
    const module = { exports: {} };
    const theirs = globalThis.Plotly;
    new Function("module", "exports", "define", new TextDecoder().decode(buffers[0]))(module, module.exports);
    globalThis.Plotly = theirs;
    shared.resolve(module.exports);
  });
  const ask = () => {
    if (shared.loaded || performance.now() - shared.asked < ASK_AGAIN_MS) return;
    shared.asked = performance.now();
    model.send({ want: "plotly" });
  };
  ask();
  const timer = setInterval(ask, 1000);
  shared.promise.then(() => clearInterval(timer));
  return { ready: shared.promise, stop: () => clearInterval(timer) };
}

function render({ model, el }) {
  const plotly = loadPlotly(model);
  const root = child(el, "");
  const canvas = mountCanvas(root, plotly.ready, (control, value) => model.send({ control, value }));
  const show = () => canvas.show(JSON.parse(model.get("blocks")));
  model.on("change:blocks", show);
  show();
  return () => {
    plotly.stop();
    canvas.close();
  };
}

export default { render };
