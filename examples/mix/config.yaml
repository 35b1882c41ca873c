# Real sources are folders or patterns, such as s3://corpus/web/**.
sources:
  - {name: prose, input: examples/text/corpus.jsonl, weight: 3}
  - {name: manual, input: examples/mix/manual.txt, weight: 1}
valid_fraction: 0.25
valid_seed: 5
token_budget: 1e4
merge: false
output_prefix: out/mix
tokenizer_name_or_path: openai-community/gpt2
append_eod: true
