"""Whole data sets of token ids, and batches of them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeAlias

import datasets
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .tokenizing import IGNORED, SKIPPED, TEMPERATURE, Row, RowTokenizer, report_outcomes

Prepared: TypeAlias = datasets.Dataset | datasets.IterableDataset
_EMPTY = "The data set has no rows to train on. Check the source, and that some labels are not -100."
_ROWS_IN_MEMORY = 16  # one row may be a whole book


def _plain_rows(rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
    columns = None
    for row in rows:
        if not hasattr(row, "items"):
            raise ValueError(f"Rows must be dicts such as {{'text': ...}}, not {type(row).__name__}.")
        columns = columns or set(row)
        if set(row) != columns:
            raise ValueError(f"Rows have different columns: {sorted(columns)} and {sorted(row)}. Give all the same.")
        yield {name: value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}


def as_dataset(data: Any) -> Prepared:
    """A `datasets` object for a list of dicts, a torch data set, or one that already is."""
    if isinstance(data, dict | str):
        raise ValueError("Give one data set of rows, such as `dataset['train']`, not a dict of splits or a path.")
    if isinstance(data, Prepared):
        return data.with_format(None)
    if isinstance(data, torch.utils.data.IterableDataset):
        return datasets.IterableDataset.from_generator(partial(_plain_rows, data))
    return datasets.Dataset.from_list(list(_plain_rows(data[index] for index in range(len(data)))))


def first_row(dataset: Prepared) -> Row:
    for row in dataset:
        return row
    raise ValueError(_EMPTY)


def _tokenize_batch(batch: Any, tokenize: RowTokenizer, names: list[str]) -> dict[str, list[Any]]:
    rows = (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
    made = [piece for row in rows for piece in tokenize(row)]
    return {name: [piece[name] for piece in made] for name in names}


@dataclass
class _TokenizedStream(torch.utils.data.IterableDataset):
    """Tokenizes as it goes, and reports what it split, truncated or skipped when a pass ends or is abandoned.

    An `endless` stream starts over by itself. To the Trainer it is then one epoch, in which a resumed run finds its
    place by counting batches.
    """

    rows: datasets.IterableDataset
    tokenize: RowTokenizer
    endless: bool

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for epoch in count() if self.endless else [0]:
            self.rows.set_epoch(epoch)
            pieces = self._one_pass()
            if (first := next(pieces, None)) is None:
                if torch.utils.data.get_worker_info() is None:  # a worker may simply have been given no shard
                    raise ValueError(_EMPTY)
                return
            yield first
            yield from pieces

    def _one_pass(self) -> Iterator[dict[str, Any]]:
        counts: Counter[int] = Counter()
        try:
            for row in self.rows:
                for piece in self.tokenize(row):
                    counts[piece["outcome"]] += 1
                    if piece.pop("outcome") != SKIPPED:
                        yield piece
        finally:
            report_outcomes(counts)


def tokenize_dataset(dataset: Prepared, tokenize: RowTokenizer, endless: bool = False) -> Any:
    """Rows of `input_ids` and `labels`, and `long_horizon_temperature` if the data has it. Streams stay streams."""
    names = list(next(tokenize(first_row(dataset))))
    if isinstance(dataset, datasets.IterableDataset):
        return _TokenizedStream(dataset, tokenize, endless)
    ids = datasets.List(datasets.Value("int32"))
    types = {"input_ids": ids, "labels": ids, "outcome": datasets.Value("int8"), TEMPERATURE: datasets.Value("float32")}
    dataset = dataset.map(
        _tokenize_batch,
        fn_kwargs={"tokenize": tokenize, "names": names},
        batched=True,
        batch_size=_ROWS_IN_MEMORY,
        writer_batch_size=_ROWS_IN_MEMORY,
        remove_columns=dataset.column_names,
        features=datasets.Features({name: types[name] for name in names}),
        desc="Tokenizing",
    )
    tally = dataset.data.column("outcome").value_counts().to_pylist()
    counts = Counter({entry["values"]: entry["counts"] for entry in tally})
    report_outcomes(counts)
    if counts[SKIPPED] == len(dataset):
        raise ValueError(_EMPTY)
    if counts[SKIPPED]:
        dataset = dataset.filter(lambda outcome: outcome != SKIPPED, input_columns="outcome")
    return dataset.remove_columns("outcome")


def collate(rows: list[Row]) -> dict[str, Tensor]:
    """Pad on the right. Padding is known by the mask alone, so a real end token that equals the pad id is trained."""

    def padded(values: Iterable[Any], fill: int) -> Tensor:
        return pad_sequence([torch.as_tensor(row) for row in values], batch_first=True, padding_value=fill).long()

    batch = {
        "input_ids": padded((row["input_ids"] for row in rows), 0),
        "attention_mask": padded(([1] * len(row["input_ids"]) for row in rows), 0),
        "labels": padded((row["labels"] for row in rows), IGNORED),
    }
    if TEMPERATURE in rows[0]:
        batch[TEMPERATURE] = torch.tensor([row[TEMPERATURE] for row in rows])
    return batch
