"""Train a small Llama on packed documents with the ``Trainer`` of transformers.

    python examples/train_with_trainer.py

It needs ``transformers`` and ``accelerate``, and downloads nothing. ``ROCM_ACCEL=0`` gives the stock run.
On a GPU, attention is routed from a few thousand tokens a batch: try ``--longest 2048``.
"""

import argparse
import random
import tempfile

import torch
import transformers

import rocm_accel

VOCABULARY = 64


def documents(count, longest):
    """Runs of consecutive tokens, of any length, which a model soon learns to continue."""
    rng = random.Random(0)
    for _ in range(count):
        first, length = rng.randrange(VOCABULARY), rng.randint(2, longest)
        yield {"input_ids": [(first + step) % VOCABULARY for step in range(length)]}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--longest", type=int, default=32, help="the most tokens in a document")
    options = parser.parse_args(arguments)

    # On an AMD GPU, enable() needs no argument.
    rocm_accel.enable(anywhere=True)

    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        # With a cache, transformers lets packed documents attend to each other.
        use_cache=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            transformers.LlamaForCausalLM(config),
            transformers.TrainingArguments(
                folder,
                max_steps=options.steps,
                per_device_train_batch_size=8,
                learning_rate=3e-3,
                bf16=torch.cuda.is_available(),
                logging_steps=1,
                save_strategy="no",
                report_to="none",
            ),
            # One row for the whole batch, with position_ids in place of padding.
            data_collator=transformers.DataCollatorWithFlattening(),
            train_dataset=list(documents(8 * options.steps, options.longest)),
        )
        trainer.train()
    print(rocm_accel.report())
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
