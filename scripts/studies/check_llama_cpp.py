"""Export a checkpoint, run llama.cpp's converter, quantizer and server on it, and compare its predictions with ours.

    python scripts/studies/check_llama_cpp.py model_cards/lhts-gpt2 --temperature 0.8 --programs LLAMA_CPP/bin

The folder must hold convert_hf_to_gguf.py, llama-quantize and llama-server. The converter needs the packages gguf and
sentencepiece. Outputs are sampled once from our q_T, and every format predicts the same positions of them.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import torch
from torch import Tensor

from lhts_hf import LHTSForCausalLM
from lhts_hf.evaluation.elbo import prompts_from_model
from lhts_hf.evaluation.intervals import jackknife, mean
from lhts_hf.evaluation.samples import Sampler
from lhts_hf.evaluation.sampling import Engine
from lhts_hf.files import Json
from lhts_hf.hub.card import LLAMA_CPP_SAMPLING, show
from lhts_hf.hub.tokenizers_by_name import own_tokenizer
from lhts_hf.inference.prompts import prompts_from_rows
from lhts_hf.release.export import export

FORMATS = ("F32", "Q8_0", "Q4_K_M")
TOP = 128  # tokens that the server reports at each position. All others count as one.
SLOTS = 8
PROMPT_LENGTH = 11
# The drawn token is ignored, and the report is from before the bias. The server would hold back part of a character.
_ONE_PREDICTION = {"n_predict": 1, "n_probs": TOP, "logit_bias": [["a", 1000]], "temperature": 0}
Post = Callable[[str, Json], Json]


def run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")


@contextmanager
def serving(program: Path, model: Path) -> Iterator[Post]:
    """Run the card's command, on one thread and a free local port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = build_opener(ProxyHandler({}))

    def post(path: str, body: Json) -> Json:
        request = Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
        with opener.open(request, timeout=600) as response:
            return json.load(response)

    flags = f"{LLAMA_CPP_SAMPLING} --host 127.0.0.1 --port {port} --threads 1 --parallel {SLOTS} --cache-ram 0"
    command = [str(program), "--model", str(model), "--ctx-size", str(256 * SLOTS), *flags.split()]
    log = model.with_suffix(".log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post("tokenize", {"content": ""})
                    break
                time.sleep(0.2)
            else:
                sys.exit(f"llama-server stopped:\n{log.read_text(errors='replace')[-2000:]}")
            yield post
        finally:
            server.terminate()


def forced_predictions(post: Post, prompts: list[list[int]], outputs: list[list[int]]) -> list[list[list[Json]]]:
    """For each row and each token of its output, the server's likeliest tokens there. Rows advance together."""
    found: list[list[list[Json]]] = [[] for _ in prompts]
    for begin in range(0, len(prompts), SLOTS):
        group = range(begin, min(begin + SLOTS, len(prompts)))
        for step in range(max(len(outputs[row]) for row in group)):
            rows = [row for row in group if step < len(outputs[row])]
            bodies = [
                {"prompt": prompts[row] + outputs[row][:step], "id_slot": row - begin, **_ONE_PREDICTION}
                for row in rows
            ]
            with ThreadPoolExecutor(SLOTS) as pool:
                for row, reply in zip(rows, pool.map(lambda body: post("completion", body), bodies), strict=True):
                    found[row].append(reply["completion_probabilities"][0]["top_logprobs"])
    return found


def lumped(top: Tensor) -> Tensor:
    """Log-probabilities of some tokens, with one more column for all the others."""
    return torch.cat([top, (1 - top.exp().sum(1, keepdim=True)).clamp(min=1e-7).log()], 1)


def divergence(first: Tensor, second: Tensor) -> float:
    return float((first.exp() * (first - second)).sum())


def compare(predictions: list[list[Json]], ours: Tensor, myopic: Tensor) -> tuple[float, float, float]:
    """For one output: KL(server || ours), KL(myopic || ours), and the largest error of a probability."""
    ids = torch.tensor([[entry["id"] for entry in step] for step in predictions])
    server = lumped(torch.tensor([[entry["logprob"] for entry in step] for step in predictions]).double())
    ours, myopic = (lumped(table.gather(1, ids).double()) for table in (ours, myopic))
    return divergence(server, ours), divergence(myopic, ours), float((server.exp() - ours.exp()).abs().max())


def check_prompting(post: Post, text: str, is_chat: bool, expected: list[int]) -> None:
    """The server must put the prefix where the model has it, once."""
    if is_chat:
        text = post("apply-template", {"messages": [{"role": "user", "content": text}]})["prompt"]
    found = post("tokenize", {"content": text, "add_special": True})["tokens"]
    if found != expected:
        sys.exit(f"llama-server reads the prompt as {found}, not as {expected}.")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--programs", type=Path, required=True)
    parser.add_argument("--temperature", type=float, required=True)
    parser.add_argument("--questions", type=Path, help="One chat message a line. By default p writes the prompts.")
    parser.add_argument("--num_prompts", type=int, default=32)
    parser.add_argument("--max_new_tokens", type=int, default=16)
    options = parser.parse_args()
    torch.set_num_threads(1)
    temperature = options.temperature
    model = LHTSForCausalLM.from_pretrained(options.model, dtype="float32")
    tokenizer = own_tokenizer(model)
    if options.questions:
        texts = options.questions.read_text(encoding="utf-8").splitlines()
        rows: list[Json] = [{"messages": [{"role": "user", "content": text}]} for text in texts]
        prompts = prompts_from_rows(model, tokenizer, rows, options.num_prompts, None, options.max_new_tokens)
    else:
        texts = ["The best way to"]
        rows = [{"prompt": texts[0]}]
        prompts = prompts_from_model(model, options.num_prompts, PROMPT_LENGTH, options.max_new_tokens, seed=0)
    sample_prompt = prompts_from_rows(model, tokenizer, rows, 1, None, 1)[0]
    engine = Engine(model, options.max_new_tokens, model.end_token_ids)
    outputs = engine.sample(prompts, Sampler(temperature, scored=False)).tokens
    tables = []
    for prompt, output in zip(prompts, outputs, strict=True):
        ids = torch.tensor([prompt + output[:-1]])
        ours = model(ids, long_horizon_temperature=temperature, logits_to_keep=len(output)).logits[0]
        base = model.reference().network(ids, logits_to_keep=len(output)).logits[0]
        tables.append((ours.log_softmax(-1), (base / temperature).log_softmax(-1)))
    prefix = model.get_input_embeddings().weight.shape[0]  # no table has a column for it, so it must never be reported

    print(f"{len(prompts)} prompts, {sum(map(len, outputs))} positions, T = {temperature:g}, 95% intervals\n")
    print("| Format | MB | Largest error of a probability | KL to ours, nats an output | Myopic's KL | Gain kept |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        export(options.model, folder / "export", temperature, None, "llama.cpp")
        whole = folder / "F32.gguf"
        converter = options.programs / "convert_hf_to_gguf.py"
        run(sys.executable, converter, folder / "export", "--outtype", "f32", "--outfile", whole)
        for name in FORMATS:
            path = folder / f"{name}.gguf"
            if path != whole:
                run(options.programs / "llama-quantize", whole, path, name, 1)
            with serving(options.programs / "llama-server", path) as post:
                check_prompting(post, texts[0], bool(options.questions), [prefix, *sample_prompt[1:]])
                found = forced_predictions(post, [[prefix, *prompt[1:]] for prompt in prompts], outputs)
            own, myopic, errors = np.array([compare(row, *pair) for row, pair in zip(found, tables, strict=True)]).T
            kept = jackknife(lambda lost, whole_gain: 100 * (1 - lost / whole_gain), own, myopic)
            figures = f"{errors.max():.4f} | {show(mean(own), 4)} | {show(mean(myopic))} | {show(kept, 1)}%"
            print(f"| {name} | {path.stat().st_size / 1e6:.0f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
