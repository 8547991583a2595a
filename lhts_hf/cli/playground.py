"""`lhts playground`."""

import os
import warnings
from dataclasses import dataclass, replace

from ..extras import import_extra
from ..options import option
from .parsing import parse_options
from .serve import HostingOptions

_TEMPERATURE = 0.5
_PARTICLES = 4


@dataclass
class PlaygroundOptions(HostingOptions):
    """Compare a model's replies with ordinary temperature's, in a browser. The flags set where the sliders start."""

    model: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "An LHTS checkpoint or a stock causal LM.")
    long_horizon_temperature: float | None = option(None, f"By default the lowest trained one, else {_TEMPERATURE}.")
    num_particles: int | None = option(None, f"By default {_PARTICLES}, and none for a trained model.")
    max_new_tokens: int = option(128, "The longest reply.")
    port: int = option(7860, "0 takes any free one.")


def run(argv: list[str]) -> None:
    options = parse_options(argv, "playground", PlaygroundOptions)
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # some of Gradio reads only this
    playground = import_extra("serve.playground", "playground")
    from ..serve.listening import address, is_local, listen, web_server
    from ..serve.scheduler import Limits

    with listen(options.host, options.port) as listener:
        url = address(listener)
        if not is_local(url):
            warnings.warn(f"The playground has no password. Anyone who can reach {url} can use it.", stacklevel=1)
        scheduler, defaults = options.load(Limits())
        trained = scheduler.model.config.trained_temperatures
        if options.long_horizon_temperature is None:
            defaults = replace(defaults, long_horizon_temperature=trained[0] if trained else _TEMPERATURE)
        if options.num_particles is None and not trained and options.temperature:
            defaults = replace(defaults, num_particles=_PARTICLES)
        with scheduler:
            app = playground.Playground(scheduler, options.model, defaults).app()
            print(f"Open {url} in a browser. Ctrl-C stops the playground.", flush=True)
            web_server(app, listener).run([listener])
