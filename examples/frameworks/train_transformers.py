"""The Transformers Trainer: a small BERT on sentences that are padded batch by batch.

python train_transformers.py [FOLDER [CHECKPOINT]]
"""

import sys
import tempfile
from typing import Any

import transformers
from tokenizers import Tokenizer, models
from toy_data import VOCABULARY, sentences

import ringfeed.torch


def train(folder: str, checkpoint: str | None = None, **arguments: Any) -> list[dict[str, float]]:
    """Returns the training and evaluation losses, in order."""
    transformers.set_seed(0)
    words = models.WordLevel({word: n for n, word in enumerate(VOCABULARY)}, unk_token="[UNK]")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), pad_token="[PAD]"
    )
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    trainer = transformers.Trainer(
        model=transformers.BertForSequenceClassification(config),
        args=transformers.TrainingArguments(
            folder,
            dataloader_num_workers=2,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=3,
            num_train_epochs=2,
            learning_rate=1e-2,
            logging_steps=1,
            save_steps=2,
            eval_strategy="epoch",
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
            **arguments,
        ),
        train_dataset=sentences(),
        eval_dataset=sentences(8),
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    logs = trainer.state.log_history
    return [{key: log[key]} for log in logs for key in ("loss", "eval_loss") if key in log]


def main(folder: str | None = None, checkpoint: str | None = None) -> list[dict[str, float]]:
    ringfeed.torch.install()
    with tempfile.TemporaryDirectory() as scratch:
        losses = train(folder or scratch, checkpoint)
    print(ringfeed.torch.stats())
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
