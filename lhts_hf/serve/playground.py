"""The playground's page. Whatever a model or a user wrote is shown in text boxes, which render no markup."""

import html
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace

import gradio as gr
from fastapi import FastAPI

from ..files import Json
from .comparison import ordinary, stream_reply
from .jobs import Job
from .prompts import chat_prompt, text_prompt
from .scheduler import QueueFullError, Scheduler
from .settings import Settings

_INTRODUCTION = (
    "Ordinary temperature favours the likeliest next token. A long horizon temperature favours replies that are likely "
    "as a whole. log p is a reply's log-likelihood under the base model: nearer to 0 is likelier."
)
_CHAT_EXAMPLES = (
    "Why is the sky blue? Answer in one sentence.",
    "Tom has 3 boxes of 4 apples and eats 2 apples. How many are left?",
    "Give me one tip for sleeping better.",
)
_TEXT_EXAMPLES = ("The capital of France is", "The most important thing about science is", "Once upon a time")
_SIDES = {"ordinary": "Ordinary temperature", "lhts": "Long horizon temperature"}

Turns = list[Json]


@contextmanager
def _showing_refusals() -> Iterator[None]:
    try:
        yield
    except (ValueError, QueueFullError) as error:
        raise gr.Error(html.escape(str(error)), print_exception=False) from None


def _seed(text: str) -> int | None:
    if text.strip() and not text.strip().isdecimal():
        raise ValueError("The seed must be a whole number, or empty.")
    return int(text) % 2**64 if text.strip() else None


def _keep(turns: Turns, reply: str) -> tuple[object, ...]:
    """Go on from one reply: the new history, its text, and an emptied question, prompt, replies and figures."""
    if not turns:
        raise gr.Error("Compare replies to a chat message first.", print_exception=False)
    history = [*turns, {"role": "assistant", "content": reply}]
    text = "\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in history)
    return history, gr.update(value=text, visible=True), [], "", "", "", "", ""


def _forget() -> tuple[object, ...]:
    return [], gr.update(value="", visible=False), [], "", "", "", "", ""


@dataclass
class Playground:
    scheduler: Scheduler
    name: str
    defaults: Settings

    async def compare(
        self,
        text: str,
        history: Turns,
        is_chat: bool,
        long_horizon_temperature: float,
        temperature: float,
        num_particles: int,
        max_new_tokens: int,
        seed: str | None,
    ) -> AsyncIterator[tuple[object, ...]]:
        """The chat being answered, and each side's reply and figures. The sides take turns, to be timed alone."""
        tokenizer = self.scheduler.tokenizer
        turns = [*history, {"role": "user", "content": text}] if is_chat else []
        shown = [""] * 2 * len(_SIDES)
        with _showing_refusals():
            prompt = chat_prompt(tokenizer, turns)[0] if is_chat else text_prompt(tokenizer, text)
            settings = replace(
                self.defaults,
                long_horizon_temperature=long_horizon_temperature,
                temperature=temperature,
                num_particles=int(num_particles),
                max_new_tokens=max(1, min(int(max_new_tokens), self.scheduler.room_after([prompt]))),
                seed=_seed(seed or ""),
                stream=True,
            )
            for side, own in enumerate([ordinary(settings), settings]):
                async with aclosing(stream_reply(self.scheduler, Job([prompt], own, is_chat=is_chat))) as replies:
                    async for reply in replies:
                        shown[2 * side : 2 * side + 2] = reply
                        yield turns, *shown

    def _controls(self) -> list[gr.components.Component]:
        """The inputs of `compare` from `is_chat` on."""
        defaults = self.defaults
        can_chat = bool(self.scheduler.tokenizer.chat_template)
        first = defaults.long_horizon_temperature
        most_particles = min(self.scheduler.limits.max_rows, max(16, defaults.num_particles))
        most_tokens = min(self.scheduler.max_length, max(512, defaults.max_new_tokens))
        with gr.Row():
            long_horizon = gr.Slider(
                min(0.05, first),
                max(1.5, first),
                first,
                step=0.05,
                label="Long horizon temperature",
                info="The left reply uses it as ordinary temperature.",
            )
            on_top = "On top, on both sides. Particles' weights undo it."
            myopic = gr.Slider(0, 2, defaults.temperature, step=0.05, label="Ordinary temperature", info=on_top)
            is_trained = self.scheduler.model.config.kind != "untrained"
            without = "With 0, the trained model alone." if is_trained else "With 0, both sides sample alike."
            info = f"Drafts kept at once. {without}"
            particles = gr.Slider(0, most_particles, defaults.num_particles, step=1, label="Particles", info=info)
        with gr.Row():
            length = gr.Slider(1, most_tokens, min(defaults.max_new_tokens, most_tokens), step=1, label="Most tokens")
            seed = gr.Textbox(label="Seed", placeholder="New replies each time", elem_id="seed")
            info = "Otherwise the model continues your text."
            is_chat = gr.Checkbox(can_chat, label="Chat", info=info, visible=can_chat, elem_id="chat")
        return [is_chat, long_horizon, myopic, particles, length, seed]

    def page(self) -> gr.Blocks:
        can_chat = bool(self.scheduler.tokenizer.chat_template)
        with gr.Blocks(title="LHTS playground", analytics_enabled=False) as page:
            gr.HTML(f"<h1>LHTS playground</h1><p><b>{html.escape(self.name)}</b>. {_INTRODUCTION}</p>")
            history = gr.State([])
            asked = gr.State([])
            earlier = gr.Textbox(label="The chat so far", interactive=False, visible=False, elem_id="history")
            prompt = gr.Textbox(label="Prompt", autofocus=True, elem_id="prompt")
            gr.Examples(list(_CHAT_EXAMPLES if can_chat else _TEXT_EXAMPLES), prompt)
            with gr.Row():
                start = gr.Button("Compare", variant="primary", elem_id="compare")
                stop = gr.Button("Stop", elem_id="stop")
                clear = gr.Button("Start again", elem_id="clear")
            shown = []
            keeps = []
            with gr.Row():
                for key, label in _SIDES.items():
                    with gr.Column():
                        reply = gr.Textbox(label=label, lines=4, interactive=False, elem_id=key)
                        figures = gr.Textbox(container=False, interactive=False, elem_id=f"{key}-figures")
                        keep = gr.Button("Go on from this reply", size="sm", visible=can_chat, elem_id=f"{key}-keep")
                    shown += [reply, figures]
                    keeps.append((keep, reply))
            controls = self._controls()

            inputs = [prompt, history, *controls]
            running = gr.on([start.click, prompt.submit], self.compare, inputs, [asked, *shown], show_progress="hidden")
            everything = [history, earlier, asked, prompt, *shown]
            stop.click(None, cancels=running)
            clear.click(_forget, None, everything, cancels=running)
            for keep, reply in keeps:
                keep.click(_keep, [asked, reply], everything, cancels=running)
        return page

    def app(self) -> FastAPI:
        theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
        return gr.mount_gradio_app(
            FastAPI(openapi_url=None),
            self.page(),
            "",
            server_name="127.0.0.1",
            theme=theme,
            footer_links=[],
            run_history=False,
            enable_monitoring=False,
            max_file_size=1,  # the page takes no uploads
            ssr_mode=False,
            mcp_server=False,
        )
