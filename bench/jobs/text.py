"""Paragraphs of Python's language reference, encoded and padded by BERT's tokenizer."""

import itertools
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from tokenizers import Tokenizer

from bench.jobs.job import Job

PARAGRAPHS = 8192


def _paragraphs() -> list[tuple[str, int]]:
    """The reference has fewer, so they repeat. This tokenizer remembers nothing."""
    texts = [each for topic in topics.values() for each in topic.split("\n\n") if each.strip()]
    return list(zip(itertools.cycle(texts), range(PARAGRAPHS)))


def _encode(tokenizer: Tokenizer, samples: list[tuple[str, int]]) -> Any:
    texts, numbers = zip(*samples, strict=True)
    encodings = tokenizer.encode_batch(texts)
    ids = torch.tensor([each.ids for each in encodings])
    mask = torch.tensor([each.attention_mask for each in encodings])
    return ids, mask, torch.tensor(numbers)


def job() -> Job:
    tokenizer = Tokenizer.from_pretrained("google-bert/bert-base-uncased")
    tokenizer.enable_truncation(512)
    tokenizer.enable_padding()
    return Job(
        dataset=_paragraphs,
        dataset_with_options=_paragraphs,
        samples=PARAGRAPHS,
        batch_size=32,
        epochs=3,
        collate=partial(_encode, tokenizer),
    )
