"""Runs in a trainer's own environment: `python train.py trl|llamafactory FOLDER TOKENIZER`. It prints its figures."""

import json
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec


def trl_figures(folder, name):
    import torch
    from datasets import load_dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer, figures = AutoTokenizer.from_pretrained(name), {}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    for kind, options in (("plain", {}), ("packed", {"padding_free": True, "max_length": None})):
        torch.manual_seed(0)
        model = LlamaForCausalLM(
            LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, use_cache=False, **sizes)
        )
        rows = load_dataset("parquet", data_files=f"{folder}/{kind}_train.parquet", cache_dir=folder)["train"]
        options |= {"max_steps": 8, "learning_rate": 0.01, "per_device_train_batch_size": len(rows), "logging_steps": 1}
        config = SFTConfig(f"{folder}/run", use_cpu=True, bf16=False, report_to=[], save_strategy="no", **options)
        trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
        trainer.train()
        figures[kind] = {"rows": len(rows), "losses": [step["loss"] for step in trainer.state.log_history[:-1]]}
    return figures


def llamafactory_figures(folder, name):
    # It imports torchaudio, which text never uses, and whose builds do not load beside a torch for CPUs.
    sys.modules["torchaudio"] = module_from_spec(ModuleSpec("torchaudio", None))
    from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import get_train_args
    from llamafactory.model import load_tokenizer

    keys = {"model_name_or_path": name, "stage": "sft", "template": "chatml", "output_dir": f"{folder}/run"}
    model, data, training, *_ = get_train_args(keys | {"tokenized_path": f"{folder}/saved", "use_cpu": True})
    tools = load_tokenizer(model)
    loaded = get_dataset(
        get_template_and_fix_tokenizer(tools["tokenizer"], data), model, data, training, "sft", **tools
    )
    return {split: [len(rows), *rows.column_names] for split, rows in loaded.items()}


if __name__ == "__main__":
    print(json.dumps({"trl": trl_figures, "llamafactory": llamafactory_figures}[sys.argv[1]](*sys.argv[2:])))
