// Run an output of `--layout transformers.js` on onnxruntime-web's WASM back end, and print the next token's id.
// usage, in a folder where onnxruntime-web is installed: node web.mjs OUTPUT 504 3575 282
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const [folder, ...ids] = process.argv.slice(2);
const config = JSON.parse(readFileSync(`${folder}/config.json`));
const [[graph, chunks]] = Object.entries(config["transformers.js_config"].use_external_data_format);
const externalData = Array.from({ length: chunks }, (_, index) => {
  const path = `${graph}_data${index ? `_${index}` : ""}`;
  return { path, data: readFileSync(`${folder}/onnx/${path}`) };
});
const options = { externalData, executionProviders: ["wasm"] };
const session = await ort.InferenceSession.create(readFileSync(`${folder}/onnx/${graph}`), options);

const row = (values) => new ort.Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
const rows = { input_ids: ids, attention_mask: ids.map(() => 1), position_ids: ids.map((_, index) => index) };
const cacheShape = [1, config.num_key_value_heads, 0, config.hidden_size / config.num_attention_heads];
const feed = (name) => (name in rows ? row(rows[name]) : new ort.Tensor("float32", [], cacheShape));
const { logits } = await session.run(Object.fromEntries(session.inputNames.map((name) => [name, feed(name)])));
const last = logits.data.slice(-logits.dims[2]);
console.log(last.reduce((best, value, index) => (value > last[best] ? index : best), 0));
