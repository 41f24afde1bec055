# shardquant quantize --config examples/job.yaml
# Keys are the flags' names. Paths are relative to where you run the command, and flags override this file.
model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
output: out
calibration: examples/sample.jsonl  # model-written and short, so the built-in text tops it up
method: gptq
bits: 4
block_size: 32
