# Paths start from the working directory: run this from the project's root.
input: examples/text/corpus.jsonl
output_prefix: out/demo
tokenizer_name_or_path: openai-community/gpt2
append_eod: true
