input: examples/instructions/rows.jsonl
output_prefix: out/instructions
tokenizer_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
handler_name: AlpacaStyleInstructionHandler
prompt_type: chatml
