"""Use `lhts serve`, with particles on, through OpenAI's client, LangChain and lm-eval, each with its defaults."""

import argparse
from typing import Any

import openai
import pydantic
from langchain_openai import ChatOpenAI
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI
from servers import NAME, lhts_serve

QUESTION = "What is the weather in Paris?"
SENTENCE = "Extract the person: Ada Lovelace was 36 years old."
FORECAST = '{"sky": "sunny", "celsius": 23}'


class GetWeather(pydantic.BaseModel):
    """Look up the weather in a city."""

    city: str


class Person(pydantic.BaseModel):
    name: str
    age: int


def _check(name: str, found: object, is_right: bool) -> bool:
    print(f"{'ok' if is_right else 'WRONG':5} {name}: {found!r}", flush=True)
    return is_right


def _openai(url: str) -> list[bool]:
    completions = openai.OpenAI(base_url=url, api_key="none").chat.completions
    asked: Any = [{"role": "user", "content": SENTENCE}]
    person = completions.parse(model=NAME, messages=asked, response_format=Person).choices[0].message.parsed
    tools = [openai.pydantic_function_tool(GetWeather)]
    messages: Any = [{"role": "user", "content": QUESTION}]
    message = completions.create(model=NAME, messages=messages, tools=tools).choices[0].message
    calls = message.tool_calls or []
    messages += [message, *({"role": "tool", "tool_call_id": call.id, "content": FORECAST} for call in calls)]
    answer = completions.create(model=NAME, messages=messages, tools=tools).choices[0].message.content
    return [
        _check("openai, parse", person, person == Person(name="Ada Lovelace", age=36)),
        _check("openai, a call", calls, "Paris" in str(calls)),
        _check("openai, after its result", answer, "23" in str(answer)),
    ]


def _langchain(url: str) -> list[bool]:
    model = ChatOpenAI(model=NAME, base_url=url, api_key=pydantic.SecretStr("none"))
    calls = model.bind_tools([GetWeather]).invoke(QUESTION).tool_calls
    passed = [_check("LangChain, bind_tools", calls, [call["args"] for call in calls] == [{"city": "Paris"}])]
    for options in ({}, {"method": "function_calling"}):
        person = model.with_structured_output(Person, **options).invoke(SENTENCE)  # type: ignore[arg-type]
        is_right = person == Person(name="Ada Lovelace", age=36)
        passed.append(_check(f"LangChain, with_structured_output({options})", person, is_right))
    return passed


def _lm_eval(url: str) -> list[bool]:
    model = LocalCompletionsAPI(model=NAME, base_url=f"{url}/completions")
    context = "The capital of France is"
    scores = model.loglikelihood([Instance("loglikelihood", {}, (context, city), 0) for city in (" Paris", " Rome")])
    (text,) = model.generate_until([Instance("generate_until", {}, (context, {"until": ["."]}), 0)])
    return [
        _check("lm-eval, loglikelihood", scores, scores[0][0] > scores[1][0]),
        _check("lm-eval, generate_until", text, "Paris" in text),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    model = parser.parse_args().model
    with lhts_serve(model, "--num_particles", "4", "--long_horizon_temperature", "0.25") as server:
        passed = [outcome for client in (_openai, _langchain, _lm_eval) for outcome in client(f"{server.url}/v1")]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
