"""The rules of docs/architecture.md."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "lhts_hf"
ORDER = re.findall(
    r"^\| `(\w+)(?:\.py|/)` \|", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.MULTILINE
)


def imported_parts(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        yield from (name.split(".")[1] for name in names if name.startswith("lhts_hf.") and "__" not in name)


def test_a_part_imports_only_from_those_listed_before_it():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or not path.name.startswith("__")]
    parts = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in paths}
    assert set(parts.values()) == set(ORDER)
    for path, part in parts.items():
        allowed = {"lm"} if part == "lm" else set(ORDER[: ORDER.index(part) + 1])
        assert set(imported_parts(path)) <= allowed, path


def test_nothing_reaches_into_a_models_or_a_trainers_private_members():
    paths = [*PACKAGE.rglob("*.py"), *(ROOT / "scripts").rglob("*.py")]
    uses = [(p.name, use) for p in paths for use in re.findall(r"\b(?:model|trainer)\._[a-z]\w*", p.read_text("utf-8"))]
    # That benchmark skips calibration in another checkout too, which has no switch for it.
    assert uses == [("benchmark_recipes.py", "trainer._objective")]
