"""`lhts harness`."""

import json
import sys

from ..extras import import_extra
from .parsing import HelpParser, number, with_hyphens
from .shared_options import DEFAULT_MODEL

_DESCRIPTION = "Run lm-evaluation-harness on a checkpoint or a stock model, with T and particles."
_OTHERS = (
    "Every flag of `lm_eval run` works too, such as --tasks, --limit, --batch_size, --apply_chat_template and "
    "--model_args. --model lhts and --model hf name the harness's model types, as they do there."
)


def harness_arguments(argv: list[str]) -> list[str]:
    """The same command as the harness spells it."""
    parser = HelpParser("harness", description=_DESCRIPTION, epilog=_OTHERS)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="A Hub id or a folder. Default: %(default)s.")
    parser.add_argument("--output", help="The harness's --output_path.")
    for name, kind, text in (
        ("long_horizon_temperature", number, "By default the checkpoint's, else 1."),
        ("num_particles", int, "Generate with this many particles, even where the task asks for greedy decoding."),
        ("length_policy", str, "stepwise, neutral or exact. By default the checkpoint's own, else stepwise."),
        (
            "neutral_repeats",
            int,
            "Give particles no bonus for what follows a repeated n-gram of this size. Default: 0.",
        ),
    ):
        parser.add_argument(*with_hyphens(name), type=kind, metavar="X", help=text)
    options, others = parser.parse_known_args(argv[1:] if argv[:1] == ["run"] else argv)
    given = {name: value for name, value in vars(options).items() if value is not None}
    if "output" in given:
        others += ["--output_path", given.pop("output")]
    model_type = given.pop("model")
    if model_type not in ("lhts", "hf"):
        if any(word.startswith("pretrained=") or ",pretrained=" in word or "=pretrained=" in word for word in others):
            raise ValueError("Name the model once: as --model, or with --model lhts as `pretrained` in --model_args.")
        given["pretrained"] = model_type
        model_type = "lhts"
    return ["run", "--model", model_type, *others, *(["--model_args", json.dumps(given)] if given else [])]


def run(argv: list[str]) -> None:
    arguments = harness_arguments(argv)
    import_extra("harness")
    from lm_eval.__main__ import cli_evaluate

    own = sys.argv
    sys.argv = ["lm_eval", *arguments]  # the harness reads them nowhere else
    try:
        cli_evaluate()
    finally:
        sys.argv = own
