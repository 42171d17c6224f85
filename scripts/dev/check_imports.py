"""Fails if sibling modules of src/, benches/ or the examples' library import each other in a circle. Tests are left out."""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]

ROOT = Path(__file__).resolve().parents[2]
ITEM = re.compile(r"^(?:pub\S* (?:struct|enum|trait|type|fn|const|static)|macro_rules!) (\w+)|^define_\w+!\(pub (\w+)", re.M)
PATH = re.compile(r"\b(crate|super)((?:::\w+)*)(?:::\{([^;]*)\};)?")


def sources(folder: Path) -> Iterator[tuple[Module, str]]:
    for file in folder.rglob("*.rs"):
        parts = file.relative_to(folder).with_suffix("").parts
        serves_tests = parts[:2] == ("ops", "table") or {"testing", "machine_code", "sample", "simulated"}.intersection(parts)
        if not parts[-1].endswith("tests") and not serves_tests:
            code = re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0])
            yield (parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts), code


def imported(module: Module, code: str) -> Iterator[Module]:
    for start, middle, names in PATH.findall(code):
        prefix = (module[:-1] if start == "super" else ()) + tuple(middle.split("::")[1:])
        for name in names.split(",") if names else [""]:
            yield prefix + tuple(re.findall(r"\w+", name)[:1])


def circles(folder: Path) -> Iterator[str]:
    modules = dict(sources(folder))
    items = {module: {a or b for a, b in ITEM.findall(code)} for module, code in modules.items()}

    def definition(path: Module) -> Module:
        """The module that defines what a path names, through any re-export."""
        depth = max(length for length in range(len(path) + 1) if path[:length] in modules)
        names = {name.removesuffix(suffix) for name in path[depth : depth + 1] for suffix in ("", "Launch", "Expand")}
        owners = [module for module in modules if module[:depth] == path[:depth] and names & items[module]]
        return min(owners, key=len, default=path[:depth])

    graph: dict[Module, set[Module]] = defaultdict(set)
    for module, code in modules.items():
        for other in map(definition, imported(module, code)):
            fork = next((depth for depth, (a, b) in enumerate(zip(module, other)) if a != b), None)
            if fork is not None:
                graph[module[: fork + 1]].add(other[: fork + 1])
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"{folder.relative_to(ROOT)}: " + " <- ".join("::".join(module) for module in error.args[1])


if __name__ == "__main__":
    sys.exit("\n".join(circle for folder in ("src", "benches/compare", "examples/common/src") for circle in circles(ROOT / folder)) or None)
