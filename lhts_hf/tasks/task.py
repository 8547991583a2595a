"""A task, read and checked before any model is loaded."""

import hashlib
from dataclasses import dataclass

from ..data.prompting import Prompter
from ..data.question_files import read_questions
from ..data.questions import Question
from .markers import Marker
from .options import QuestionOptions

FEWEST_TO_SPLIT = 50
_MOST_FOR_PICKING = 200
_FEWEST_CONTEXTS = 5  # with fewer, nothing can be said of other contexts, and each question counts by itself


@dataclass
class Task:
    questions: list[Question]
    prompter: Prompter
    marker: Marker

    @classmethod
    def read(
        cls, options: QuestionOptions, split: str | None = None, config_name: str | None = None, stream: bool = False
    ) -> "Task":
        reading = {"split": split, "config_name": config_name, "streaming": stream}
        source = str(options.dataset)
        prompter, questions = read_questions(source, options, limit=options.limit, needs_answers=True, **reading)
        return cls(questions, prompter, Marker.fitting(questions, options.marker, options.answer_pattern))

    def groups(self) -> list[str]:
        """Each question's group. Those of one context, and copies of one question, are not independent."""
        groups = [question.context or self.prompter.text(question) for question in self.questions]
        return groups if len(set(groups)) >= _FEWEST_CONTEXTS else list(map(self.prompter.text, self.questions))

    def split(self, num_picking: int | None) -> tuple[list[int], list[int]]:
        """The questions to pick settings on, and those to report on. No group is in both, and no seed plays a part."""
        total = len(self.questions)
        if num_picking is None:
            num_picking = min(total // 3, _MOST_FOR_PICKING) if total >= FEWEST_TO_SPLIT else 0
        elif num_picking >= total:
            raise ValueError(
                f"--num_picking {num_picking} leaves none of the {total} questions to report on. Lower it."
            )
        members: dict[bytes, list[int]] = {}
        for index, group in enumerate(self.groups()):
            members.setdefault(hashlib.sha256(group.encode()).digest(), []).append(index)
        picking: set[int] = set()
        for key in sorted(members):
            if len(picking) + len(members[key]) <= num_picking:
                picking.update(members[key])
        return sorted(picking), [index for index in range(total) if index not in picking]
