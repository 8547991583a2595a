"""The settings of decoding, the table of samplers, and the rule that chooses a call's sampler and T.

`SamplingParams` holds what a caller asked for. Its method `resolved` is that rule, which docs/generation.md gives as a
table, and every interface decodes with the `ResolvedParams` that it returns.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from transformers import GenerationConfig

from ..model.configuration import LHTSConfig
from ..model.temperatures import as_temperatures
from .beams import BeamSearch
from .independent import IndependentSamples
from .length import LENGTH_POLICIES, choose_length_policy
from .loop import Method, Reads
from .particles import DistinctParticles
from .repeats import ngram_size
from .rules import Rules
from .search import DEFAULT_LENGTH_BONUS, Search

DEFAULT_PARTICLES = 4
DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The settings with which `LLM` writes a reply. A setting that is left as None follows the sampler and the model.

    Args:
        sampler: One of "greedy", "myopic", "vote", "likeliest", "beam", "particles", "search" and "particle_vote",
            which run the base model, or "model", "model_greedy" and "model_particles", which run a trained checkpoint.
            By default, the model and the other settings choose the sampler.
        long_horizon_temperature: The T of the target p^(1/T). On an untrained model, a T other than 1 runs particles.
        temperature: The ordinary, myopic temperature. Particles apply it to p before T. At 0, sampling becomes greedy
            decoding, and particles become the search.
        num_particles: K, which is the number of particles, of beams, or of samples in a vote. The default is 4 for a
            sampler that takes K, and 0 switches particles off.
        length_policy: How particles weigh replies of different lengths: "stepwise", "neutral" or "exact". The default
            is the checkpoint's own policy, and "stepwise" on an untrained model.
        neutral_repeats: Particles get no bonus for what follows a repeated n-gram of this size, which keeps loops
            down. The default is 2 for tokens of words, more for a small alphabet, and 0 under the exact policy.
        length_bonus: The nats that the search adds to a reply's worth for each new token. The default is 0.3.
        top_k: Only this many of the likeliest tokens are allowed at each step. 0 allows all.
        top_p: Only the likeliest tokens that hold this much of the probability are allowed at each step.
        min_p: A token is ruled out if it has less than this share of the likeliest token's probability.
        max_new_tokens: A reply is cut off at this many tokens.
        stop: Texts that end a reply. They are left out of it.
        seed: With a seed, a prompt gets the same reply in any batch and any command, up to rounding.
        marker: The rule by which a vote reads a reply's answer, as in `evaluate_task`.
        answer_pattern: A regular expression. A vote reads only its last match, or that match's group.
        json_schema: Replies are JSON that fits this schema, which is a dict, its JSON text or a pydantic class.
        frequency_penalty: A token loses this many nats for each time that the reply already has it.
        presence_penalty: A token loses this many nats if the reply already has it.
        repetition_penalty: This multiplies the log-probability of every token that the prompt or the reply has.
        logit_bias: Maps token ids to numbers that are added to their log-probabilities. The bias and the three
            penalties change the model, and so they change the target of particles too.
        ignore_eos: Whether to go on past end tokens, as load tests want.
        logprobs: If set, each token of a reply gets its log-probability, and this many of its likeliest alternatives.
        reward: A function `reward(text, finished, row)`, or its name as "file.py:name". It returns a log weight, and
            `-math.inf` rejects the text. `row` is the prompt's record without its answers, and can be left out. The
            target is multiplied by exp(reward) of the finished reply. On unfinished text, the value only steers.

    Example:
        >>> from lhts_hf import SamplingParams
        >>> params = SamplingParams(long_horizon_temperature=0.5, max_new_tokens=64)
        >>> params.resolved().label
        '4 particles at T = 0.5'
    """

    sampler: str | None = None
    long_horizon_temperature: float | None = None
    temperature: float = 1.0
    num_particles: int | None = None
    length_policy: str | None = None
    neutral_repeats: int | None = None
    length_bonus: float | None = None
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    stop: Sequence[str] = ()
    seed: int | None = None
    marker: str | Callable[..., object] | None = None
    answer_pattern: str | None = None
    json_schema: Mapping[str, Any] | str | type | None = None  # kept as text
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | Sequence[tuple[int, float]] = ()  # kept as pairs
    ignore_eos: bool = False
    logprobs: int | None = None
    reward: str | Callable[..., float] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
        for name, choices in (("sampler", tuple(SAMPLERS)), ("length_policy", LENGTH_POLICIES)):
            if getattr(self, name) not in (None, *choices):
                raise ValueError(f"`{name}` must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        if self.long_horizon_temperature is not None:
            self._check_temperature("long_horizon_temperature", allow_zero=False)
            self._check_sampler_takes_temperature()
        self._check_temperature("temperature", allow_zero=True)
        for name in ("num_particles", "neutral_repeats", "seed", "logprobs"):
            if getattr(self, name) is not None:
                self._check_whole(name, least=0)
        self._check_whole("top_k", least=0)
        self._check_whole("max_new_tokens", least=1)
        for name in ("top_p", "min_p"):
            if not isinstance(getattr(self, name), Real) or not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"`{name}` must be from 0 to 1, not {getattr(self, name)!r}.")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"`stop` must hold texts that are not empty, not {self.stop!r}.")
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise ValueError(f"`answer_pattern` is not a valid regular expression: {error}.") from None
        check_repeats(self.length_policy, self.neutral_repeats or 0)
        if self.length_bonus is not None and not (_is_finite(self.length_bonus) and self.length_bonus >= 0):
            raise ValueError(f"`length_bonus` must be a number of at least 0, not {self.length_bonus!r}.")
        self._check_penalties()
        if not (self.reward is None or isinstance(self.reward, str) or callable(self.reward)):
            raise ValueError(f'`reward` must be a function, or name one as "file.py:name", not {self.reward!r}.')
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", _schema_text(self.json_schema))
            if self.ignore_eos:
                raise ValueError("`ignore_eos` would leave a reply no way to end after its JSON. Remove it.")

    def _check_sampler_takes_temperature(self) -> None:
        if self.sampler is not None and not takes_temperature(self.sampler) and self.long_horizon_temperature != 1:
            raise ValueError(
                f"The sampler {self.sampler!r} takes no `long_horizon_temperature`. Remove one of the two, or set "
                "`temperature` for ordinary temperature."
            )

    def _check_penalties(self) -> None:
        for name in ("frequency_penalty", "presence_penalty", "repetition_penalty"):
            if not _is_finite(getattr(self, name)):
                raise ValueError(f"`{name}` must be a number, not {getattr(self, name)!r}.")
        if self.repetition_penalty <= 0:
            raise ValueError(f"`repetition_penalty` must be above 0, not {self.repetition_penalty}. 1 is none.")
        pairs = dict(self.logit_bias or ()).items()
        if not all(isinstance(token, Integral) and int(token) >= 0 and _is_finite(bias) for token, bias in pairs):
            raise ValueError("`logit_bias` must map token ids to finite numbers, such as {13: -100}.")
        object.__setattr__(self, "logit_bias", tuple(sorted((int(token), float(bias)) for token, bias in pairs)))

    def _check_temperature(self, name: str, allow_zero: bool) -> None:
        value = getattr(self, name)
        if not isinstance(value, Real):
            raise ValueError(f"`{name}` must be one number, not {value!r}. For one a prompt, give a list of params.")
        as_temperatures(value, name, allow_zero=allow_zero)  # type: ignore[arg-type]

    def _check_whole(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise ValueError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")

    def resolved(
        self,
        config: LHTSConfig | None = None,
        defaults: Mapping[str, Any] | None = None,
        vocabulary_size: int | None = None,
    ) -> "ResolvedParams":
        """Choose the sampler and T that these settings decode with on one model, and fill in every default.

        A setting that the sampler ignores gets its neutral value.

        Args:
            config: the model's config. None stands for any model that is not trained.
            defaults: the model's generation config, as a mapping. The call's own settings come before it.
            vocabulary_size: the model's number of tokens, if there is no config to read it from.
        """
        stored = {name: value for name, value in (defaults or {}).items() if value is not None}

        def given(name: str, default: Any = None) -> Any:
            return stored.get(name, default) if getattr(self, name) is None else getattr(self, name)

        size = given("num_particles")
        name = self.sampler or self._choose_sampler(config, size, given("long_horizon_temperature", 1))
        if self.temperature == 0:
            name = SAMPLERS[name].at_zero or name
        sampler = SAMPLERS[name]
        _check_model(name, config)

        long_horizon = self.long_horizon_temperature
        temperature = 0.0 if sampler.is_deterministic else self.temperature
        if sampler.long_horizon is None:  # only "myopic" can have been given a T, which is an ordinary one to it
            temperature *= long_horizon or 1
            long_horizon = 1.0
        elif self.sampler is None or sampler.reads != "base":
            long_horizon = given("long_horizon_temperature")

        policy = repeats = None
        if sampler.has_particles:
            policy = choose_length_policy(config, given("length_policy"), temperature)
            if vocabulary_size is None and config is not None:
                vocabulary_size = config.text_config.get_text_config().vocab_size
            repeats = self.neutral_repeats or 0
            if policy != "exact":
                repeats = given("neutral_repeats", ngram_size(vocabulary_size))
        chosen: dict[str, Any] = {
            "sampler": name,
            "long_horizon_temperature": float(long_horizon or sampler.default_long_horizon(config)),
            "temperature": round(float(temperature), 12),
            "num_particles": int(size or DEFAULT_PARTICLES) if sampler.is_wide else 0,
            "length_policy": policy,
            "neutral_repeats": repeats,
            "length_bonus": float(given("length_bonus", DEFAULT_LENGTH_BONUS)) if name == "search" else None,
        }
        return ResolvedParams(**vars(self) | chosen)

    def _choose_sampler(self, config: LHTSConfig | None, num_particles: int | None, long_horizon: float) -> str:
        """Choose the sampler of a call that names none. The two numbers are the call's own, or else the model's."""
        if has_learned(config):
            return "model_particles" if num_particles else "model"
        if num_particles or (num_particles is None and long_horizon != 1):
            return "particles"
        if self.long_horizon_temperature not in (None, 1):
            raise ValueError(
                "This model is not trained, so only particles can give it a `long_horizon_temperature`, and "
                "`num_particles=0` switches them off. Remove one of the two, or set `temperature` for ordinary "
                "temperature."
            )
        return "myopic"


@dataclass(frozen=True, kw_only=True)
class ResolvedParams(SamplingParams):
    """The settings that a call decodes with, as `SamplingParams.resolved` returns them.

    T is 1 and `num_particles` is 0 for a sampler that has none. `length_policy` and `neutral_repeats` are None unless
    the sampler has particles, and `length_bonus` is None unless it is the search.
    """

    sampler: str
    long_horizon_temperature: float
    num_particles: int

    @property
    def kind(self) -> "Sampler":
        """The sampler's entry in `SAMPLERS`."""
        return SAMPLERS[self.sampler]

    @property
    def branches(self) -> int:
        """The most rows that one reply takes at once."""
        return self.num_particles or 1

    @property
    def label(self) -> str:
        """These settings in words, such as "4 particles at T = 0.25"."""
        label = self.kind.label.format(T=self.long_horizon_temperature, t=self.temperature, K=self.num_particles)
        if self.length_bonus not in (None, DEFAULT_LENGTH_BONUS):
            label += f", length bonus {self.length_bonus:g}"
        return label

    def resolved(
        self,
        config: LHTSConfig | None = None,
        defaults: Mapping[str, Any] | None = None,
        vocabulary_size: int | None = None,
    ) -> "ResolvedParams":
        """Nothing is left to choose, so this only checks that the model can run the sampler."""
        _check_model(self.sampler, config)
        return self

    def method(self, rules: Rules) -> Method[Any]:
        """Return the method that decodes with these settings. Its state is a `PoolState`."""
        return self.kind.method(self, rules)


def has_learned(config: LHTSConfig | None) -> bool:
    """Say whether training has given the model a q_T. One that a trainer has only prepared is still the base model."""
    return config is not None and config.kind != "untrained" and config.trained_temperatures is not None


def takes_temperature(sampler: str) -> bool:
    """Say whether a sampler can be given a long horizon T. "myopic" can, and multiplies its `temperature` by it."""
    return sampler == "myopic" or SAMPLERS[sampler].long_horizon is not None


def default_temperature(config: LHTSConfig, generation_config: GenerationConfig) -> float:
    """Return the T at which a model generates if a call sets nothing.

    For a trained checkpoint that is its stored T, or else 0.5 held within its trained range.
    """
    return SamplingParams().resolved(config, vars(generation_config)).long_horizon_temperature


def _check_model(sampler: str, config: LHTSConfig | None) -> None:
    if SAMPLERS[sampler].reads != "base" and (config is None or config.kind == "untrained"):
        raise ValueError(f"The sampler {sampler!r} needs a trained LHTS checkpoint as the model.")


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _schema_text(schema: Any) -> str:
    """Return a schema as JSON text, which can be hashed. Its keys keep their order, since replies follow that order."""
    try:
        if isinstance(schema, str):
            schema = json.loads(schema)
        elif hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if not isinstance(schema, Mapping):
            raise TypeError(f"it is a {type(schema).__name__}")
        return json.dumps(dict(schema), allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f'`json_schema` must be a JSON object, such as {{"type": "object"}}: {error}.') from None


def check_repeats(length_policy: str | None, neutral_repeats: int) -> None:
    if neutral_repeats and length_policy == "exact":
        raise ValueError(
            '`neutral_repeats` measures the bonus from a length cost, and `length_policy="exact"` has none. '
            'Use "stepwise" or "neutral", or remove `neutral_repeats`.'
        )


class Sampler(NamedTuple):
    """Describes one way to write a reply. Every command offers each entry of `SAMPLERS`: see docs/architecture.md."""

    label: str  # with {T}, {t} for ordinary temperature, and {K}
    method: Callable[[ResolvedParams, Rules], Method[Any]]
    pick: Literal["draw", "heaviest", "likeliest", "vote"] = "heaviest"  # how the reply is taken from the ended pool
    rival: str | None = None  # what someone would run instead, on the same budget
    reads: Reads = "base"
    long_horizon: float | None = None  # its default T, or None if it has no use for one
    is_wide: bool = False  # whether it takes K
    has_particles: bool = False
    is_deterministic: bool = False
    at_zero: str | None = None  # the sampler that it becomes at an ordinary temperature of 0
    about: str = ""  # its definition, for the report pages and the playground

    @property
    def title(self) -> str:
        """Its label without any settings, such as "vote of K particles"."""
        return re.sub(r"( at( T =)?)? \{[Tt]:g\}", "", self.label).format(K="K")

    def default_long_horizon(self, config: LHTSConfig | None) -> float:
        """Return its default T, kept within the trained range if it uses the trained model."""
        value = self.long_horizon or 1.0
        if self.reads == "base" or config is None or config.trained_temperatures is None:
            return value
        low, high = config.trained_temperatures
        return min(max(value, low), high)


def _samples(params: ResolvedParams, rules: Rules) -> IndependentSamples:
    return IndependentSamples(params.branches, rules, is_greedy=params.kind.is_deterministic)


def _beams(params: ResolvedParams, rules: Rules) -> BeamSearch:
    return BeamSearch(params.branches, rules)


def _particles(params: ResolvedParams, rules: Rules) -> DistinctParticles:
    return DistinctParticles(
        params.branches,
        rules,
        params.neutral_repeats or 0,
        steered=params.kind.reads == "both",
        run_on=params.kind.pick == "vote",
        temperature=params.temperature,
    )


def _search(params: ResolvedParams, rules: Rules) -> Search:
    return Search(params.branches, rules, params.length_bonus or 0.0)


SAMPLERS: dict[str, Sampler] = {
    "greedy": Sampler("greedy", _samples, is_deterministic=True, about="Takes the likeliest token at every step."),
    "myopic": Sampler(
        "myopic temperature {t:g}",
        _samples,
        rival="greedy",
        at_zero="greedy",
        about="Ordinary temperature. It draws one token at a time, and cannot look ahead.",
    ),
    "vote": Sampler(
        "vote of {K} at {t:g}",
        _samples,
        pick="vote",
        rival="beam",
        is_wide=True,
        about="Draws K replies at a myopic temperature, and takes the commonest answer.",
    ),
    "likeliest": Sampler(
        "likeliest of {K} at {t:g}",
        _samples,
        pick="likeliest",
        rival="vote",
        is_wide=True,
        about="Draws K replies at a myopic temperature, and takes the likeliest.",
    ),
    "beam": Sampler(
        "beam search of {K}",
        _beams,
        rival="vote",
        is_wide=True,
        is_deterministic=True,
        about="Keeps the K likeliest drafts, and takes the reply with the highest log p for each token.",
    ),
    "particles": Sampler(
        "{K} particles at T = {T:g}",
        _particles,
        pick="draw",
        rival="beam",
        is_wide=True,
        long_horizon=0.25,
        has_particles=True,
        at_zero="search",
        about="Keeps up to K drafts, weighted by how likely each is as a whole, and draws one by weight.",
    ),
    "search": Sampler(
        "search of {K} at T = {T:g}",
        _search,
        rival="beam",
        is_wide=True,
        long_horizon=0.43,
        is_deterministic=True,
        about="Keeps the K best drafts, reads on past the first reply to end, and pays a bonus for each new token.",
    ),
    "particle_vote": Sampler(
        "vote of {K} particles at T = {T:g}",
        _particles,
        pick="vote",
        rival="vote",
        is_wide=True,
        long_horizon=0.5,
        has_particles=True,
        at_zero="search",
        about="Runs K particles to their ends, and takes the answer that has the most weight.",
    ),
    "model": Sampler(
        "trained model at T = {T:g}",
        _samples,
        rival="myopic",
        reads="trained",
        long_horizon=0.5,
        at_zero="model_greedy",
        about="Draws one reply from the checkpoint, which was trained to favour replies that are likely as a whole.",
    ),
    "model_greedy": Sampler(
        "trained model at T = {T:g}, greedy",
        _samples,
        rival="greedy",
        reads="trained",
        long_horizon=0.5,
        is_deterministic=True,
        about="Takes the trained checkpoint's likeliest token at every step.",
    ),
    "model_particles": Sampler(
        "{K} particles at T = {T:g}, steered by the trained model",
        _particles,
        pick="draw",
        rival="particles",
        is_wide=True,
        reads="both",
        long_horizon=0.5,
        has_particles=True,
        at_zero="search",
        about="Particles, with the trained checkpoint choosing which drafts to keep.",
    ),
}
