"""`lhts serve` and `lhts playground`, and what a command says without its extra."""

import json
import os
import sys

import benchmark_server
import pytest

from lhts_hf.cli.main import main
from lhts_hf.serve import listening


def refusal(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    assert stop.value.code == 1
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("command", "library", "module", "extra"),
    [
        ("serve", "fastapi", "serve.api", "serve"),
        ("playground", "fastapi", "serve.playground.app", "playground"),
        ("harness --tasks x", "lm_eval.api.registry", "harness", "harness"),
        ("evaluate boolq", "lm_eval", "benchmarks.helm", "harness"),
        ("evaluate mauve", "mauve", "benchmarks.mauve_score", "mauve"),
        ("train diffusion --dataset x", "diffusers", "diffusion.trainer", "diffusion"),
    ],
)
def test_without_its_extra_a_command_says_what_to_install(
    command, library, module, extra, monkeypatch, tmp_path, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"lhts_hf.{module}", raising=False)
    assert refusal(command, capsys).endswith(f'pip install ".[{extra}]"')


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--port 70000", "`port` must be"),
        ("--api_key=", "API key is empty"),
        ("--port 0 --max_length 48", "holds 47 tokens"),
        ("--port 0 --num_particles 65", "limit of 64"),
    ],
)
def test_a_bad_flag_is_refused_before_serving(flags, message, base_folder, capsys):
    assert message in refusal(f"serve --model {base_folder} {flags}", capsys)


def test_a_port_in_use_is_refused_before_the_model_loads(capsys):
    with listening.listen("127.0.0.1", 0) as taken:
        assert "Change --host or --port" in refusal(f"serve --model missing --port {taken.getsockname()[1]}", capsys)


def test_the_playground_starts_on_this_machine_alone(base_folder, monkeypatch, capsys):
    monkeypatch.setattr("uvicorn.Server.run", lambda server, sockets: None)
    main(["playground", "--model", base_folder, "--port", "0"])
    assert "Open http://127.0.0.1:" in capsys.readouterr().out


def test_the_command_serves_many_clients(base_folder, tmp_path):
    os.environ["LHTS_API_KEY"] = "secret"
    output = tmp_path / "figures.json"
    flags = "--clients 4 --requests 1 --max_tokens 4 --prompt a"
    benchmark_server.main(["--model", base_folder, *flags.split(), "--output", str(output)])
    rows = json.loads(output.read_text())
    assert [(row["clients"], row["particles"]) for row in rows] == [(1, 0), (4, 0), (1, 4), (4, 4)]
    assert all(row["tokens"] >= row["replies"] >= row["clients"] for row in rows)
