input: examples/chat/chats.jsonl
output_prefix: out/chat
tokenizer_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
handler_name: ChatHandler
