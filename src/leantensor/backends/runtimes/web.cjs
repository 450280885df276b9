// Runs models on onnxruntime-web's WebAssembly build. Each line of standard input is a request,
// and each line of standard output an answer. Tensors pass as files of their bytes.
const fs = require("node:fs");
const { createRequire } = require("node:module");
const readline = require("node:readline");

const [folder, threads, level] = process.argv.slice(-3);
const ort = createRequire(`${folder}/package.json`)(folder);
ort.env.wasm.numThreads = Number(threads);
ort.env.logLevel = "fatal";
const ARRAYS = {
  float32: Float32Array, float64: Float64Array, float16: Uint16Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
let session;

async function answer({ model, inputs, outputs }) {
  if (model) {
    const old = session;
    session = undefined;
    await old?.release();
    const options = { executionProviders: ["wasm"], graphOptimizationLevel: level, logSeverityLevel: 4 };
    session = await ort.InferenceSession.create(fs.readFileSync(model), options);
  }
  const feeds = Object.fromEntries(inputs.map(({ name, file, type, dims }) => {
    const bytes = new Uint8Array(fs.readFileSync(file));
    return [name, new ort.Tensor(type, new ARRAYS[type](bytes.buffer), dims)];
  }));
  const results = await session.run(feeds);
  return outputs.map(({ name, file }) => {
    const { type, dims, data } = results[name];
    if (!(type in ARRAYS)) throw new Error(`unsupported data type: ${type}`);
    fs.writeFileSync(file, new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    return { type, dims };
  });
}

(async () => {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const reply = await answer(JSON.parse(line)).then(
      (results) => ({ results }),
      (error) => ({ error: String(error?.message ?? error), crashed: error instanceof WebAssembly.RuntimeError }),
    );
    process.stdout.write(`\nanswer: ${JSON.stringify(reply)}\n`);
  }
  process.exit();
})();
