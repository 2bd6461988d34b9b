"""Writes docs/api.md. It parses the source and imports nothing, so the page does not depend on installed libraries."""

import ast
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """# API reference

`make docs` generates this page from the docstrings. For examples, see [Kernels](kernels/README.md),
[Translation](translation.md#python-api), [Data](data.md#python-api) and [Architecture](architecture.md#adding-a-model).
"""
# The public names of each module below `allaprima`. An empty list stands for the module's `__all__`.
PUBLIC_NAMES = {
    "kernels": [],
    "kernels.nn": [],
    "engine.errors": ["UsageError"],
    "engine.data": [],
    "engine.data.demo": ["write_demo"],
    "engine.inference": ["load", "Translator"],
    "engine.inference.video": ["translate_video"],
    "engine.inference.animation": ["write_animation"],
    "engine.inference.exporting": ["export"],
    "engine.inference.hub_export": ["export_for_hub"],
    "engine.inference.official": ["convert"],
    "engine.metrics.evaluation": ["evaluate", "evaluate_directory", "write_manifest"],
    "engine.metrics.evaluator": ["EvaluationOptions", "Evaluator"],
    "engine.metrics.scorer": ["Scorer"],
    "engine.metrics.bootstrap": ["estimate_mean"],
    "engine.storage.results": ["MetricResult"],
    "engine.registry": ["ModelSpec"],
    "engine.settings": ["resolve_settings"],
    "engine.settings.stored": ["DatasetInfo"],
    "engine.training.loop": ["train"],
    "engine.training.callbacks": ["TrainingEvent"],
    "engine.training.recipe": ["Recipe", "Update", "NoiseSpec", "StepCache"],
    "engine.training.optimizers": ["AdamConfig"],
    "models.cfft": ["Layout", "Translator"],
}
VISIBLE_DECORATORS = {"abstractmethod", "cached_property", "classmethod", "contextmanager", "property", "staticmethod"}

Definition = ast.FunctionDef | ast.ClassDef


def get_source_path(module: str) -> Path:
    path = ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def find_definition(path: Path, name: str) -> tuple[Path, Definition] | None:
    """Follow imports to the definition of `name`. Return None for a submodule or a type alias."""
    for node in reversed(ast.parse(path.read_text("utf-8")).body):  # an implementation follows its overloads
        if isinstance(node, Definition) and node.name == name:
            return path, node
        if isinstance(node, ast.ImportFrom) and node.module and name in (alias.name for alias in node.names):
            package = path.parents[node.level - 1].relative_to(ROOT).parts if node.level else ()
            target = get_source_path(".".join([*package, node.module.removeprefix("allaprima.")]))
            return find_definition(target, name) if target != path else None
    return None


def read_exports(module: ast.Module) -> list[str]:
    (node,) = (x for x in module.body if isinstance(x, ast.Assign) and ast.unparse(x.targets[0]) == "__all__")
    return sorted(ast.literal_eval(node.value), key=str.lower)


def format_header(source_lines: list[str], node: Definition) -> str:
    """Return the `def` or `class` statement of `node` as written, without its body and comments."""
    header = "\n".join(line.partition("  # ")[0] for line in source_lines[node.lineno - 1 : node.body[0].lineno - 1])
    header = textwrap.dedent(header.partition(":\n")[0].removesuffix(":"))
    decorators = (ast.unparse(decorator).rpartition(".")[2] for decorator in node.decorator_list)
    return "".join(f"@{name}\n" for name in decorators if name in VISIBLE_DECORATORS) + header


def render_definition(path: Path, node: Definition, name: str, heading: str = "###") -> Iterator[str]:
    """Yield the paragraphs for `node` and for its public methods."""
    source_lines = path.read_text("utf-8").splitlines()
    lines, members = [format_header(source_lines, node)], node.body if isinstance(node, ast.ClassDef) else []
    for member in members:
        if isinstance(member, ast.AnnAssign) and not ast.unparse(member.target).startswith("_"):
            lines += source_lines[member.lineno - 1 : member.end_lineno]  # with its trailing comment
        elif isinstance(member, ast.FunctionDef) and member.name in ("__init__", "forward"):
            lines.append(textwrap.indent(format_header(source_lines, member), "    "))
    yield f"{heading} `{name}`"
    yield "\n".join(["```py", *lines, "```"])
    yield ast.get_docstring(node) or ""
    for member in members:
        if isinstance(member, ast.FunctionDef) and not member.name.startswith("_") and ast.get_docstring(member):
            yield from render_definition(path, member, f"{name}.{member.name}", "####")


def render_page() -> str:
    paragraphs = [INTRODUCTION.strip()]
    paragraphs.append("\n".join(f"- [`allaprima.{x}`](#allaprima{x.replace('.', '')})" for x in PUBLIC_NAMES))
    for module, names in PUBLIC_NAMES.items():
        path = get_source_path(module)
        paragraphs.append(f"## `allaprima.{module}`")
        for name in names or read_exports(ast.parse(path.read_text("utf-8"))):
            if definition := find_definition(path, name):
                paragraphs += render_definition(*definition, name)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
