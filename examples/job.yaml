# shardquant quantize --config examples/job.yaml
# Keys are the flags' names. Paths are relative to where you run the command, and flags override this file.
model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
output: out
calibration: examples/sample.jsonl  # model-written, and only enough for a first run: bring real data
method: gptq
bits: 4
block_size: 32
