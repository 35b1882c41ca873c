# Paths start from this file's folder.
output: ../../out/nightly
cron: "0 2 * * *"
timezone: Asia/Shanghai
keep: 7

jobs:
  clicks:
    job: records
    config:
      recipe: ../clicks/recipe.yaml
      train: ../clicks/train.csv
  text:
    job: tokenize
    config:
      input: ../text/corpus.jsonl
      tokenizer_name_or_path: openai-community/gpt2
      append_eod: true
  twice:
    job: merge
    needs: text
    config:
      input: ["{needs.text}", "{needs.text}"]
