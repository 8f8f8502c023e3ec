"""Trainer jobs that are built from a few choices, with tiny models that need no download."""

import json
import os
import random
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import trainbus

WORDS = ["<pad>", "<eos>", "<mask>", *(f"w{n}" for n in range(29))]


@dataclass
class Choices:
    kind: str = "causal"
    stream: bool = False
    patience: int | None = None
    args: dict = field(default_factory=dict)


def random_choices(number):
    pick = random.Random(number).choice
    args = {"gradient_accumulation_steps": pick([1, 2, 4]), "bf16": pick([False, False, True])}
    args |= {"lr_scheduler_type": pick(["linear", "cosine"]), "max_grad_norm": pick([1.0, 0])}
    args |= pick([{}, {"max_steps": 7}, {"num_train_epochs": 2.5}])
    args |= pick(
        [{}, {"dataloader_num_workers": 1}, {"train_sampling_strategy": "group_by_length"}]
    )
    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
    args |= pick([{}, by_epoch, {"load_best_model_at_end": True}, {"eval_on_start": True}])
    return Choices(pick(["causal", "masked", "classes", "lora", "seq2seq"]), args=args)


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "mask_token": "<mask>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def rows(count, kind):
    source = random.Random(count)
    ids = [[source.randrange(3, 32) for _ in range(source.randrange(5, 12))] for _ in range(count)]
    if kind == "sft":
        return datasets.Dataset.from_dict({"text": [" ".join(WORDS[n] for n in x) for x in ids]})
    labels = {"classes": [x[0] % 2 for x in ids], "seq2seq": [x[:4] for x in ids]}
    return datasets.Dataset.from_dict(
        {"input_ids": ids} | ({"labels": labels[kind]} if kind in labels else {})
    )


def parts_of(kind, words):
    if kind in ("masked", "classes"):
        config = hf.BertConfig(
            vocab_size=32,
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
        )
        if kind == "masked":
            collator = hf.DataCollatorForLanguageModeling(words, mlm_probability=0.5)
            return {"model": hf.BertForMaskedLM(config), "data_collator": collator}

        def accuracy(found):
            return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}

        return {"model": hf.BertForSequenceClassification(config), "compute_metrics": accuracy}
    if kind == "seq2seq":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        model = hf.T5ForConditionalGeneration(
            hf.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
        )
        return {
            "model": model,
            "data_collator": hf.DataCollatorForSeq2Seq(words, model),
            "compute_metrics": lambda found: {"length": (found.predictions > 0).mean()},
        }
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_positions=32, **sizes))
    if kind == "lora":
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    collator = hf.DataCollatorForLanguageModeling(words, mlm=False)
    return {"model": model} | ({} if kind == "sft" else {"data_collator": collator})


def build(choices, folder, callbacks=()):
    """The trainer, and what its callbacks are told."""
    hf.set_seed(0)
    words, calls, kind = tokenizer(), [], choices.kind
    make, make_args, more = hf.Trainer, hf.TrainingArguments, {}
    if kind == "seq2seq":
        make, make_args = hf.Seq2SeqTrainer, hf.Seq2SeqTrainingArguments
        more = {"predict_with_generate": True, "generation_max_length": 5}
    elif kind == "sft":
        import trl

        make, make_args, more = trl.SFTTrainer, trl.SFTConfig, {"bf16": False, "max_length": 16}

    def noting(name):
        return lambda self, args, state, control, **_: calls.append([name, state.global_step])

    names = {x for x in vars(hf.TrainerCallback) if x.startswith("on_")} - {"on_save"}
    callbacks = [
        type("Recorder", (hf.TrainerCallback,), {x: noting(x) for x in names})(),
        *callbacks,
    ]
    if choices.patience:
        callbacks.append(hf.EarlyStoppingCallback(choices.patience, 10.0))
    args = {
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "use_cpu": True,
        "report_to": [],
    }
    args |= {"logging_steps": 3, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    args |= {"save_total_limit": 2, "disable_tqdm": True, "dataloader_pin_memory": False}
    train = rows(22, kind)
    trainer = make(
        args=make_args(str(folder), **args | more | choices.args),
        train_dataset=train.to_iterable_dataset().shuffle(seed=1) if choices.stream else train,
        eval_dataset=rows(6, kind),
        processing_class=words,
        callbacks=callbacks,
        **parts_of(kind, words),
    )
    trainer.remove_callback(hf.PrinterCallback)
    return trainer, calls


def _without_times(row):
    return {k: float(v) for k, v in row.items() if not k.endswith(("time", "_per_second"))}


def outcome(trainer, output):
    """All that two runs of one job must agree on."""
    folders = sorted(Path(trainer.args.output_dir).glob("checkpoint-*"))
    return {
        "weights": trainer.model.state_dict(),
        "output": [output.global_step, output.training_loss, _without_times(output.metrics)],
        "history": list(map(_without_times, trainer.state.log_history)),
        "best": Path(trainer.state.best_model_checkpoint or "").name,
        "files": {each.name: sorted(x.name for x in each.iterdir()) for each in folders},
    }


def main(folder, ours, choices, kill_at=None, resume=None):
    """In a process of its own. With `kill_at`, that step gets SIGKILL once a save is on disk."""
    from tests.support import until

    class Killer(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == kill_at and state.is_world_process_zero:
                until(lambda: Path(folder, "checkpoint-4/trainer_state.json").exists())
                os.kill(os.getpid(), signal.SIGKILL)

    trainer, _ = build(Choices(**choices), folder, [Killer()])
    output = trainbus.hf.train(trainer, resume) if ours else trainer.train()
    if trainer.is_world_process_zero():
        torch.save(outcome(trainer, output), Path(folder, "outcome.pt"))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
