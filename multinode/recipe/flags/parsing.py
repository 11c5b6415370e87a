"""Turn the command line and YAML files into typed values. Nothing here guesses a type."""

import dataclasses
import difflib
import math
import os
import re
import textwrap
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import fire
import yaml

from multinode.errors import InputError
from multinode.files import read_config_text

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Typed(NamedTuple):
    """A value as the user wrote it."""

    text: str | None  # None for a flag with no value, as in --resume
    where: str = ""  # "file:line: " if it came from a file


class Option(NamedTuple):
    """One field of a dataclass, seen as a flag."""

    name: str
    kind: Any
    default: Any
    about: dict[str, Any]

    def parse(self, typed: Typed) -> Any:
        if typed.text is None and self.is_switch:
            return True
        if not typed.text:
            raise InputError(f"{typed.where}--{self.name} needs a value, as in --{self.name}=...")
        try:
            return self.within_limits(self.convert(typed.text))
        except ValueError as error:
            raise InputError(f"{typed.where}--{self.name}={typed.text}: expected {error}") from None

    def convert(self, text: str) -> Any:
        if self.is_switch and text.lower() in BOOLEANS:
            return BOOLEANS[text.lower()]
        if self.kind is bool or (self.is_switch and self.kind is int and not text.isdecimal()):
            raise ValueError("true or false, or a whole number" if self.kind is int else "true or false")
        if self.kind is int:
            number = re.fullmatch(r"[+-]?[0-9]+(_[0-9]{3})*(\.[0-9]*)?([eE][+-]?[0-9]{1,2})?", text)
            # 2.0 and 1e3 are whole, but 1.000 may be a thousand as much of Europe writes it.
            if not number or re.fullmatch(r"[0-9]{1,3}\.000", text):
                raise ValueError("a whole number")
            if (value := Decimal(text)) != int(value):
                raise ValueError("a whole number")
            return int(value)
        if self.kind is float:
            if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text) or math.isinf(float(text)):
                raise ValueError("a finite number, such as 0.001 or 1e-3")
            return float(text)
        if self.kind is Path:  # absolute, so that a run resumes from any folder
            return Path(os.path.abspath(os.path.expanduser(text)))
        if self.kind is str:
            return text
        choices = {str(choice): choice for choice in get_args(self.kind)}
        if text not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return choices[text]

    def within_limits(self, value: Any) -> Any:
        if "at_least" in self.about and value < self.about["at_least"]:
            raise ValueError(f"{self.about['at_least']} or more")
        if "at_most" in self.about and value > self.about["at_most"]:
            raise ValueError(f"{self.about['at_most']} or less")
        if "above" in self.about and value <= self.about["above"]:
            raise ValueError(f"more than {self.about['above']}")
        if "below" in self.about and value >= self.about["below"]:
            raise ValueError(f"less than {self.about['below']}")
        return value

    @property
    def is_switch(self) -> bool:
        """Whether it may be given with no value."""
        return self.kind is bool or "switch" in self.about

    @property
    def help(self) -> str:
        choices = ", ".join(map(str, get_args(self.kind)))
        return ". ".join(filter(None, [self.about.get("help"), choices and f"One of: {choices}"]))


def options(owner: type) -> dict[str, Option]:
    """The flags that a dataclass defines."""
    hints, found = get_type_hints(owner), {}
    for field in filter(lambda field: field.init, dataclasses.fields(owner)):
        kind = hints[field.name]
        if get_origin(kind) in (Union, UnionType) and get_args(kind)[1:] == (NoneType,):
            kind = get_args(kind)[0]
        if kind not in (bool, int, float, str, Path) and get_origin(kind) is not Literal:
            raise InputError(
                f"{owner.__name__}.{field.name} cannot be a flag: use bool, int, float, str, Path or Literal"
            )
        found[field.name] = Option(field.name, kind, field.default, dict(field.metadata))
    return found


def read_command_line(argv: list[str]) -> dict[str, Typed]:
    # Given the real main(), fire would read 1e3 as a number, take "false" for true, and train
    # before it noticed a misspelt flag. So it gets a function that only collects text.
    found: dict[str, Typed] = {}

    @fire.decorators.SetParseFn(str)
    def collect(*words: str, **flags: str) -> None:
        if words:
            raise InputError(f"'{words[0]}' is not a flag. Flags look like --name=value; see --help.")
        alone = [word for word, after in zip(argv, [*argv[1:], "-"], strict=False) if after[:1] == "-"]
        bare = {word.lstrip("-").replace("-", "_") for word in alone if "=" not in word}
        for name, text in flags.items():
            if f"no{name}" in bare and text == "False":  # fire reads a bare --nodes as --des=False
                name, text = f"no{name}", "True"
            found[name] = Typed(None if name in bare and text == "True" else text)

    for word in argv:
        if re.fullmatch(r"-+(=.*)?", word):  # fire's own separators
            raise InputError(f"'{word}' is not a flag. Flags look like --name=value; see --help.")
    fire.Fire(collect, command=argv)
    return found


def read_config(path: Path) -> dict[str, Typed]:
    # compose() leaves the values as text. YAML's own types would make 1e-4 a string and 010 eight.
    try:
        root = yaml.compose(read_config_text(path), yaml.SafeLoader)
    except yaml.YAMLError as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise InputError(f"{path}:{line}: not valid YAML: {getattr(error, 'problem', error)}") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply. Expected lines such as 'lr: 1e-4'.") from None
    if root is None or root.tag.endswith(":null"):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path}:{root.start_mark.line + 1}: expected lines such as 'lr: 1e-4'")
    found: dict[str, Typed] = {}
    seen = set()
    for key, value in root.value:
        where = f"{path}:{key.start_mark.line + 1}: "
        if not isinstance(key, yaml.ScalarNode):  # printing a key of nested aliases could fill the memory
            raise InputError(f"{where}expected the name of a flag, not a list or a section")
        name = key.value.lstrip("-").replace("-", "_")
        if not isinstance(value, yaml.ScalarNode):
            raise InputError(f"{where}{name} takes one value, not a list or a section")
        if name in seen:
            raise InputError(f"{where}{name} is set twice")
        if name == "config":
            raise InputError(f"{where}one config file cannot name another")
        seen.add(name)
        if not value.tag.endswith(":null"):
            found[name] = Typed(value.value, where)
    return found


def parse(typed: dict[str, Typed], known: dict[str, Option]) -> dict[str, Any]:
    """The typed values of those flags that are known."""
    values = {}
    for name, value in typed.items():
        if name in known:
            values[name] = known[name].parse(value)
        elif name[:2] == "no" and value.text is None and name[2:] in known and known[name[2:]].is_switch:
            values[name[2:]] = False  # fire's --nocompile
    return values


def refuse_unknown(typed: dict[str, Typed], known: dict[str, Option]) -> None:
    for name, value in typed.items():
        if not parse({name: value}, known):
            nearest = difflib.get_close_matches(name.lower(), known, n=1)
            advice = f"Did you mean --{nearest[0]}?" if nearest else "--help lists the flags."
            raise InputError(f"{value.where}there is no flag --{name}. {advice}")


def describe(flags: Iterable[Option], titles: dict[str, str]) -> str:
    """The help text of these flags. `titles` maps a flag to the heading that goes before it."""
    lines = []
    for option in flags:
        lines += [f"\n{titles[option.name]}:"] if option.name in titles else []
        default = "" if option.default in (None, dataclasses.MISSING) else f"={option.default}"
        lines.append(f"  --{option.name}{default}")
        lines += textwrap.wrap(option.help, 100, initial_indent=" " * 8, subsequent_indent=" " * 8)
    return "\n".join(lines)
