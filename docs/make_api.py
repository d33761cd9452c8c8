"""Writes api.md from the docstrings: ``python docs/make_api.py``."""

import importlib
import inspect
import re
from pathlib import Path
from typing import Any

MODULES = (
    "som_torch",
    "som_torch.metrics",
    "som_torch.sklearn",
    "som_torch.plot",
    "lightning_modules",
)
EXTRA = {"lightning_modules": ["lightning_modules.model.ImageClassifier"]}


def markdown(docstring: str) -> str:
    text = docstring.replace("``", "`")
    text = re.sub(r"^(Args|Attributes):\n", r"\1:\n\n", text, flags=re.M)
    text = re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"\n {8}(?=\S)", "\n  ", text)
    return re.sub(r"^>>>.*", r"```pycon\n\g<0>\n```", text, count=1, flags=re.M | re.S)


def signature(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def entry(name: str, value: Any) -> list[str]:
    lines = [f"### {name}", f"`{name}{signature(value)}`", markdown(inspect.getdoc(value) or "")]
    for member, own in vars(value).items() if inspect.isclass(value) else ():
        is_method = inspect.isfunction(own) or isinstance(own, classmethod)
        if member.startswith("_") or not (is_method or isinstance(own, property)):
            continue
        bound = getattr(value, member)
        if bound.__doc__:
            call = f"{name}.{member}{signature(bound) if is_method else ''}"
            lines += [f"**`{call}`**", markdown(inspect.cleandoc(bound.__doc__))]
    return lines


def render() -> str:
    lines = ["# API reference", "Made from the docstrings by `python docs/make_api.py`."]
    for path in MODULES:
        module = importlib.import_module(path)
        own = [
            n
            for n, v in vars(module).items()
            if getattr(v, "__module__", "") == path and n[0] != "_"
        ]
        lines.append(f"## {path}")
        for name in getattr(module, "__all__", own):
            lines += entry(name, getattr(module, name))
        for parent, _, name in (extra.rpartition(".") for extra in EXTRA.get(path, [])):
            lines += entry(name, getattr(importlib.import_module(parent), name))
    return "\n\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render(), encoding="utf-8")
