import asyncio
import json
import time

import browser
import gradio as gr
import pytest
import tiny
import torch
from selenium.webdriver import Keys
from serving import Gate, hosting, wait_until

from lhts_hf import LHTSForCausalLM
from lhts_hf.serve.playground import Playground
from lhts_hf.serve.scheduler import Limits, Scheduler
from lhts_hf.serve.settings import Settings

MARKUP = "<img src=x onerror=window.ran=1>**a**"


def compared(model, *inputs):
    async def last(playground):
        return [shown async for shown in playground.compare(*inputs)][-1]

    with Scheduler(model, tiny.tokenizer(), Limits()) as scheduler:
        return asyncio.run(last(Playground(scheduler, "tiny", Settings(8))))


def test_the_left_side_is_the_base_model_and_both_are_scored_by_it():
    model = tiny.learned()
    base = tiny.base()
    ids = torch.tensor([[tiny.START, *tiny.tokenizer()("abc").input_ids]])
    _, *shown = compared(model, "abc", [], False, 0.3, 0, 0, 6, "")
    greedy = {"do_sample": False, "max_new_tokens": 6, "pad_token_id": 0, "attention_mask": torch.ones_like(ids)}
    outputs = [base.generate(ids, **greedy), model.generate(ids, long_horizon_temperature=0.3, **greedy)]
    assert not torch.equal(*outputs)
    for output, text, figures in zip(outputs, shown[::2], shown[1::2], strict=True):
        assert text == tiny.tokenizer().decode(output[0, 4:], skip_special_tokens=True)
        log_p = base(output).logits[0, 3:-1].log_softmax(-1).gather(1, output[0, 4:, None]).sum()
        assert figures.startswith(f"log p {log_p:.1f} ")


@pytest.mark.parametrize(
    ("text", "temperature", "seed", "message"),
    [("a" * 60, 1, "", "Shorten"), ("a", 0, "", "greedy"), ("a", 1, "x", "seed")],
)
def test_a_refusal_is_shown(text, temperature, seed, message):
    with pytest.raises(gr.Error, match=message):
        compared(tiny.learned(), text, [], True, 0.5, temperature, 2, 6, seed)


@pytest.mark.skipif(not (browser.CHROMIUM and browser.DRIVER), reason="needs chromium and chromedriver")
def test_the_page_in_a_browser():
    tokenizer = tiny.tokenizer(letters=[f"{MARKUP}{index}" for index in range(53)])  # so that the model writes markup
    model = LHTSForCausalLM.from_base(tiny.base(max_position_embeddings=2048, eos_token_id=None))
    with (
        Scheduler(model, tokenizer, Limits()) as scheduler,
        hosting(Playground(scheduler, MARKUP, Settings(6, 0.5, num_particles=2)).app()) as url,
        browser.opened(url) as page,
    ):
        page.write("prompt", MARKUP)
        page.write("seed", "1")
        with Gate(model) as gate:
            gate.tickets.release(4)
            page.click("compare")
            wait_until(lambda: page.read("ordinary"))
            assert page.read("ordinary-figures") == ""  # the reply is still being written
        wait_until(lambda: page.read("lhts-figures"))
        reply = page.read("lhts")
        assert MARKUP in reply and "6 tokens" in page.read("ordinary-figures")
        page.click("lhts-keep")
        assert wait_until(lambda: page.read("history")) == f"User: {MARKUP}\nAssistant: {reply}"
        assert page.driver.execute_script("return [window.ran, document.querySelector('img[src=x]')]") == [None, None]

        events = [json.loads(entry["message"])["message"] for entry in page.driver.get_log("performance")]
        asked = [
            event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"
        ]
        assert asked and [name for name in asked if name.startswith("http") and not name.startswith(url)] == []

        page.find("input[aria-label='number input for Most tokens']").send_keys(Keys.CONTROL, "a", Keys.NULL, "300\t")
        for leave in (lambda: page.click("stop"), lambda: page.driver.get("about:blank")):
            with Gate(model) as gate:
                page.click("compare")
                (job,) = wait_until(lambda: scheduler._running)
                leave()
                while not job.cancelled:  # Gradio looks for its reader between two pieces of text
                    gate.tickets.release()
                    time.sleep(0.1)
            wait_until(lambda: not scheduler._running)
            assert len(gate.rows) < job.settings.max_new_tokens == 300
