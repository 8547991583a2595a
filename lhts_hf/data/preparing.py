"""Tokenize whole data sets for training, and pad their rows into batches."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any, TypeAlias

import datasets
import pyarrow as pa
import torch
from datasets.fingerprint import generate_random_fingerprint
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .arrow import bars_if_large, features_of, has_structs, stored, without_padding
from .columns import TEMPERATURE, Row
from .prompting import Prompter
from .report import Report
from .rows import as_clean_row, clean_row, empty_column, is_chat, located_rows
from .tokenizing import IGNORED, SKIPPED, RowTokenizer, report_outcomes
from .turn_marks import PIECE_CHARS

Prepared: TypeAlias = datasets.Dataset | datasets.IterableDataset
_EMPTY = "The data set has no rows to train on. Check the source, and that some labels are not -100."
_BYTES_IN_MEMORY = 200_000


def _batch_size(dataset: datasets.Dataset) -> int:
    """Return how many rows to hold at once. Short prompts are quicker in large batches, but one row may be a book."""
    return min(1000, 1 + _BYTES_IN_MEMORY * len(dataset) // (1 + dataset.data.nbytes))


def _cleaned(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield clean rows. Empty ones are kept, to be counted with the others that have nothing to train on."""
    report = Report()
    records = ((f"Row {number}", row) for number, row in enumerate(rows, 1))
    try:
        yield from (row for _, row in located_rows(records, report, Prompter(), keep_empty=True))
    finally:
        report.log("The data")


def as_dataset(data: Any) -> Prepared:
    """Convert a list of dicts or a torch data set to a `datasets` object, if it is not one already."""
    if isinstance(data, dict | str):
        raise ValueError("Give one data set of rows, such as `dataset['train']`, not a dict of splits or a path.")
    if isinstance(data, Prepared):
        return _without_structs(data.with_format(None))
    if isinstance(data, torch.utils.data.IterableDataset):
        return datasets.IterableDataset.from_generator(partial(_cleaned, data))
    rows = list(_cleaned(data[index] for index in range(len(data))))
    features = features_of(first_row(rows))
    return datasets.Dataset.from_list([stored(row, features) for row in rows], features)


def _without_structs(data: Prepared) -> Prepared:
    """Undo Arrow's padding of a chat's objects, while the schema still says which nulls are padding."""
    schema = data.features.arrow_schema if data.features else None
    if schema is None or not any(map(has_structs, schema.types)) or not is_chat(first := first_row(data)):
        return data
    if isinstance(data, datasets.IterableDataset):
        return data.map(partial(without_padding, schema=schema))
    report = Report()
    clean_row(data[0], "Row 1", report)
    report.log("The data")
    features = features_of(first)
    with bars_if_large(data.data.nbytes):
        return data.map(
            partial(_restored, schema=schema, features=features),
            with_indices=True,
            remove_columns=data.column_names,
            features=features,
            writer_batch_size=_batch_size(data),
            desc="Reading chats",
        )


def _restored(row: Row, index: int, schema: pa.Schema, features: datasets.Features) -> Row:
    return stored(as_clean_row(without_padding(row, schema), f"Row {index + 1}"), features)


def first_row(dataset: Iterable[Row]) -> Row:
    """Return the clean row that shows what kind of data this is: the first that is not empty, if one comes soon."""
    first = None
    for number, record in enumerate(islice(dataset, 1000), 1):
        row = as_clean_row(record, f"Row {number}")
        if not empty_column(row):
            return row
        first = first or row
    if first is None:
        raise ValueError(_EMPTY)
    return first


def _tokenize_batch(
    batch: Mapping[str, Sequence[object]], indices: list[int], tokenize: RowTokenizer, names: list[str]
) -> dict[str, list[object]]:
    rows = (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
    made = list(tokenize.batch((f"Row {index + 1}", row) for index, row in zip(indices, rows, strict=True)))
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

    def __iter__(self) -> Iterator[Row]:
        for epoch in count() if self.endless else [0]:
            self.rows.set_epoch(epoch)
            pieces = self._one_pass()
            if (first := next(pieces, None)) is None:
                if torch.utils.data.get_worker_info() is None:  # a worker may simply have been given no shard
                    raise ValueError(_EMPTY)
                return
            yield first
            yield from pieces

    def _one_pass(self) -> Iterator[Row]:
        counts: Counter[int] = Counter()
        try:
            for number, row in enumerate(self.rows, 1):
                for piece in self.tokenize(row, f"Row {number}"):
                    counts[piece["outcome"]] += 1
                    if piece.pop("outcome") != SKIPPED:
                        yield piece
        finally:
            report_outcomes(counts)


def tokenize_dataset(dataset: Prepared, tokenize: RowTokenizer, endless: bool = False) -> Any:
    """Turn a data set into rows of `input_ids` and `labels`, with T if it has that. A stream stays a stream."""
    names = ["input_ids", "labels", "outcome", *[TEMPERATURE] * (TEMPERATURE in first_row(dataset))]
    sample = next(iter(dataset))
    if isinstance(sample.get("text"), str):
        sample = {**sample, "text": sample["text"][:PIECE_CHARS]}
    next(tokenize(sample, "Row 1"))  # errors and warnings come now, even for a stream or from the cache
    if isinstance(dataset, datasets.IterableDataset):
        return _TokenizedStream(dataset, tokenize, endless)
    ids = datasets.List(datasets.Value("int32"))
    types = {"input_ids": ids, "labels": ids, "outcome": datasets.Value("int8"), TEMPERATURE: datasets.Value("float32")}
    with bars_if_large(dataset.data.nbytes):
        dataset = dataset.map(
            _tokenize_batch,
            fn_kwargs={"tokenize": tokenize, "names": names},
            batched=True,
            with_indices=True,
            batch_size=_batch_size(dataset),
            writer_batch_size=_batch_size(dataset),
            remove_columns=dataset.column_names,
            features=datasets.Features({name: types[name] for name in names}),
            desc="Tokenizing",
            # Hashing a tokenizer takes seconds, and rows that are only in memory have no cache to look up.
            new_fingerprint=None if dataset.cache_files else generate_random_fingerprint(),
        )
    tally = dataset.data.column("outcome").value_counts().to_pylist()
    counts = Counter({entry["values"]: entry["counts"] for entry in tally})
    report_outcomes(counts)
    if counts[SKIPPED] == len(dataset):
        raise ValueError(_EMPTY)
    if counts[SKIPPED]:
        with bars_if_large(dataset.data.nbytes):
            dataset = dataset.filter(lambda outcome: outcome != SKIPPED, input_columns="outcome")
    return dataset.remove_columns("outcome")


def collate(rows: Sequence[Row]) -> dict[str, Tensor]:
    """Pad on the right. Padding is known by the mask alone, so a real end token that equals the pad id is trained."""

    def padded(values: Iterable[Sequence[int]], fill: int) -> Tensor:
        return pad_sequence([torch.as_tensor(row) for row in values], batch_first=True, padding_value=fill).long()

    batch = {
        "input_ids": padded((row["input_ids"] for row in rows), 0),
        "attention_mask": padded(([1] * len(row["input_ids"]) for row in rows), 0),
        "labels": padded((row["labels"] for row in rows), IGNORED),
    }
    if TEMPERATURE in rows[0]:
        batch[TEMPERATURE] = torch.tensor([row[TEMPERATURE] for row in rows])
    return batch
