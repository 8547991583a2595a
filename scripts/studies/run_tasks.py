"""The accuracy figures of docs/accuracy.md. Run it again to continue after a stop.

DATA holds mawps, svamp and xquad, each as a folder with questions.jsonl (question, answers, and for xquad context).
Settings are picked, and the model is trained, only on questions that are not reported.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from lhts_hf.files import write_text
from lhts_hf.tasks.options import QuestionOptions
from lhts_hf.tasks.task import Task

ROOT = Path(__file__).parents[2]
OUTPUT = Path("outputs/tasks")
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TRAINED = OUTPUT / "trained"
RELEASE = ROOT / "model_cards/lhts-smollm2-135m-instruct"
REPORTED = {"mawps": 600, "svamp": 260, "xquad": 260}
INSTRUCTION = "Solve the problem in one line."
EXAMPLES = str(ROOT / "scripts/examples/worked_problems.csv")
SUMS = ["--system_prompt", INSTRUCTION, "--examples", EXAMPLES, "--max_new_tokens", "96", "--batch_size", "96"]
READING = ["--template", r"{context}\n\nAnswer in a few words: {question}", "--marker", "contains"]
READING += ["--max_new_tokens", "32", "--batch_size", "48"]

HALF = "--dtype bfloat16 --batch_size 160"
PICKING = "--long_horizon_temperature 0.1 0.25 0.5 --myopic_temperature 0.3 0.7 --num_particles 4 --neutral_repeats 2"
PICKING += f" {HALF}"
PARTICLES = f"--samplers particles --long_horizon_temperature 0.25 {HALF}"
# What the picking runs chose.
SEARCHES = "--samplers greedy vote beam particles --myopic_temperature 0.7 --num_particles 4 --neutral_repeats 2"
ONE_SAMPLE = "--samplers greedy myopic model model_greedy --myopic_temperature 0.3"
T = "--long_horizon_temperature"

# The name of each run: its questions, its model and its samplers.
RUNS: dict[str, tuple[str, str | Path, str]] = {
    "pick": ("mawps-picking", MODEL, f"--samplers greedy myopic vote likeliest beam particles {PICKING}"),
    "pick-repeats": ("mawps-picking", MODEL, f"{PARTICLES} --num_particles 4 --neutral_repeats 0"),
    "pick-size": ("mawps-picking", MODEL, f"{PARTICLES} --num_particles 8 --neutral_repeats 2"),
    "mawps": ("mawps", MODEL, f"{SEARCHES} {T} 0.1"),
    "svamp": ("svamp", MODEL, f"{SEARCHES} {T} 0.1"),
    "xquad": ("xquad", MODEL, f"{SEARCHES} {T} 0.1"),
    "svamp-weighted": ("svamp", MODEL, f"{SEARCHES.replace(' particles ', ' particle_vote ')} {T} 0.5"),
    "mawps-trained": ("mawps-half", TRAINED, f"{ONE_SAMPLE} {T} 0.25"),
    "mawps-release": ("mawps-half", RELEASE, f"{ONE_SAMPLE} {T} 0.5"),
}
CONTINUES = {"svamp-weighted": "svamp"}  # it reuses its rivals' replies


def lhts(*arguments: str | Path) -> None:
    subprocess.run([Path(sys.executable).with_name("lhts"), *arguments], check=True)


def split(data: Path) -> None:
    """Spread the reported questions evenly through each file. The rest, less any copies of those, is for picking."""
    for name, count in REPORTED.items():
        lines = (data / name / "questions.jsonl").read_text("utf-8").splitlines(keepends=True)
        reported = [lines[place * len(lines) // count] for place in range(count)]
        asked = {json.loads(line)["question"] for line in reported}
        write_text(OUTPUT / f"{name}.jsonl", "".join(reported))
        write_text(OUTPUT / f"{name}-half.jsonl", "".join(reported[::2]))
        rest = [line for line in lines if json.loads(line)["question"] not in asked]
        write_text(OUTPUT / f"{name}-picking.jsonl", "".join(rest))


def train() -> None:
    """On the prompts of the word problems that are not reported. The trainer never sees an answer."""
    rows = []
    for name in ("mawps", "svamp"):
        dataset = str(OUTPUT / f"{name}-picking.jsonl")
        task = Task.read(QuestionOptions(dataset, chat=True, system_prompt=INSTRUCTION, examples=EXAMPLES))
        rows += [task.prompter.row(question) for question in task.questions]
    prompts = OUTPUT / "prompts.jsonl"
    write_text(prompts, "".join(json.dumps(row) + "\n" for row in rows))
    recipe = ROOT / "scripts/recipes/word_problems.yaml"
    subprocess.run(
        [ROOT / "scripts/releases/train_or_resume", TRAINED, "--config", recipe, "--dataset", prompts], check=True
    )


def measure(name: str, more: Sequence[str]) -> None:
    questions, model, samplers = RUNS[name]
    output = OUTPUT / f"{name}.json"
    if not output.exists():
        progress = output.with_suffix(".progress.jsonl")
        if name in CONTINUES and not progress.exists():
            shutil.copy(OUTPUT / f"{CONTINUES[name]}.progress.jsonl", progress)
        flags = [*(READING if "xquad" in questions else SUMS), *shlex.split(samplers), *more]
        source = ["--model", model, "--dataset", OUTPUT / f"{questions}.jsonl", "--chat", "--num_picking", "0"]
        lhts("evaluate", "task", *source, *flags, "--keep_progress", "--output", output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", nargs="+", choices=["train", *RUNS], default=["train", *RUNS])
    options, more = parser.parse_known_args()
    OUTPUT.mkdir(parents=True, exist_ok=True)
    split(options.data)
    for name in options.runs:
        if name == "train":
            train()
        else:
            measure(name, more)


if __name__ == "__main__":
    main()
