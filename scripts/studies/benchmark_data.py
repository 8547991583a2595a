"""Time and memory to read and tokenize a text, and ten copies of it, in several formats. Linux only.

Memory is the growth in the process's own peak, without the Arrow cache, which is mapped from disk.
"""

import argparse
import csv
import json
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path


def write(path: Path, text: str) -> None:
    rows = [text[begin : begin + 2000] for begin in range(0, len(text), 2000)]
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([["text"], *([row] for row in rows)])
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps({"text": row}) + "\n" for row in rows)
        else:
            file.write(text.replace("\n", " "))


def own_memory() -> float:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) / 1000


def measure(path: Path) -> str:
    from transformers import AutoTokenizer

    from lhts_hf.data.loading import load_rows
    from lhts_hf.data.preparing import tokenize_dataset
    from lhts_hf.data.tokenizing import RowTokenizer

    tokenize = RowTokenizer(AutoTokenizer.from_pretrained("openai-community/gpt2"), 50256, [50256], 50257, 1024)
    readings = [own_memory()]

    def watch() -> None:
        while True:
            readings.append(own_memory())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    rows = tokenize_dataset(load_rows(path), tokenize)
    return f"{len(rows)} rows, {time.perf_counter() - start:.1f} s, {max(readings) - readings[0]:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="A text file of a few MB, such as part of text8.")
    parser.add_argument("--formats", nargs="+", default=["txt", "jsonl", "csv"], choices=["txt", "jsonl", "csv"])
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HF_DATASETS_CACHE=folder, HF_DATASETS_DISABLE_PROGRESS_BARS="1")
        for suffix in options.formats:
            for copies in (1, 10):
                path = Path(folder, f"copies{copies}.{suffix}")
                write(path, text * copies)
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    print(f"{suffix}, {path.stat().st_size / 1e6:.0f} MB: {pool.submit(measure, path).result()}")


if __name__ == "__main__":
    main()
