"""PTX text to a tree of declarations and statements. Operands stay as text."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass, field


class Unsupported(Exception):
    """PTX that the stand-in does not implement."""


@dataclass
class Declaration:
    space: str  # reg, param, local, shared, global or const
    type: str
    name: str
    align: int
    count: int  # of elements; for `%r<8>`, of registers
    numbered: bool
    extern: bool
    initial: list[str]

    @property
    def bytes(self) -> int:
        return self.count * bits(self.type) // 8


@dataclass
class Label:
    name: str


@dataclass
class Statement:
    text: str
    guard: str | None
    opcode: str
    operands: list[str]


@dataclass
class Function:
    name: str
    is_kernel: bool
    results: list[Declaration]
    parameters: list[Declaration]
    directives: dict[str, list[int]]
    body: list  # declarations, labels, statements and nested lists of them


@dataclass
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Declaration] = field(default_factory=dict)


TYPES = {"pred": 1, "tf32": 32, "f16x2": 32, "bf16x2": 32, "bf16": 16, "f16": 16, "f32": 32}
TYPES |= {"f64": 64} | {f"{kind}{size}": size for kind in "bsu" for size in (8, 16, 32, 64)}


def bits(type: str) -> int:
    return TYPES[type]


def literal(text: str, type: str) -> int:
    """The bits of a number written in PTX, as a value of `type`."""
    prefix = text[:2].lower()
    if prefix == "0f":
        if type != "f64":
            return int(text[2:], 16)
        number = struct.unpack(">f", bytes.fromhex(text[2:]))[0]
    elif prefix == "0d":
        if type != "f32":
            return int(text[2:], 16)
        number = struct.unpack(">d", bytes.fromhex(text[2:]))[0]
    elif type in ("f32", "f64") and prefix != "0x":
        number = float(text)
    else:
        digits = text.rstrip("U")
        try:
            value = int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)
        except ValueError:
            raise Unsupported(f"the operand {text}") from None
        return value % (1 << max(bits(type), 32))
    return int.from_bytes(struct.pack(">f" if type == "f32" else ">d", number))


NAME = r"[\w$%]+"
_IGNORED = re.compile(
    r'^[ \t]*\.(?:version|target|address_size|file|loc)\s[^\n]*|\.pragma\s+"[^"]*"\s*;'
    r"|//[^\n]*|/\*.*?\*/|\.section\s+\.debug\w+\s*\{.*?\}",
    re.MULTILINE | re.DOTALL,
)
_HEADER = re.compile(
    r"\s*(?:\.(?:visible|extern|weak)\s+)*\.(entry|func)\s*(?:\(([^)]*)\))?"
    rf"\s*({NAME})\s*(?:\(([^)]*)\))?([^;{{]*)([;{{])"
)
_TOP_LEVEL = re.compile(r"\s*([^;]+);")
_ITEM = re.compile(rf"[\s;]*(?:([{{}}])|({NAME})\s*:(?!:)|([^;]+);)")
_STATEMENT = re.compile(rf"(?:@(!?{NAME}) )?([\w.:]+)(.*)")
_OPERAND = re.compile(r"\[[^]]*\]|\{[^}]*\}|\([^)]*\)|[^,]+")
_QUALIFIER = re.compile(r"\s*\.(?:align\s+(\d+)|attribute\s*\([^)]*\)|(\w+))")
_DECLARATOR = re.compile(rf"({NAME})(?:<(\d+)>)?((?:\[\d*\])*)")
_SPACES = ("reg", "param", "local", "shared", "global", "const")


def parse(text: str) -> Module:
    text = _IGNORED.sub("", text).rstrip("\0 \t\r\n")
    module, at = Module(), 0
    while at < len(text):
        if header := _HEADER.match(text, at):
            kind, results, name, parameters, directives, opener = header.groups()
            at = header.end()
            if opener == "{":
                body, at = _body(text, at)
                signature = _parameters(results), _parameters(parameters), _directives(directives)
                module.functions[name] = Function(name, kind == "entry", *signature, body)
        elif match := _TOP_LEVEL.match(text, at):
            module.variables |= {each.name: each for each in _declarations(match[1])}
            at = match.end()
        else:
            raise Unsupported(f"the text {text[at : at + 60]!r}")
    return module


def _body(text: str, at: int) -> tuple[list, int]:
    items: list = []
    while match := _ITEM.match(text, at):
        brace, label, statement = match.groups()
        at = match.end()
        if brace == "}":
            return items, at
        if brace:
            inner, at = _body(text, at)
            items.append(inner)
        elif label:
            items.append(Label(label))
        elif statement[0] == ".":
            items += _declarations(statement)
        else:
            items.append(_statement(" ".join(statement.split())))
    raise Unsupported("a function with no closing brace")


def _statement(text: str) -> Statement:
    match = _STATEMENT.fullmatch(text)
    if not match:
        raise Unsupported(f"the statement `{text}`")
    return Statement(text, match[1], match[2], _OPERAND.findall(match[3].replace(" ", "")))


def _parameters(text: str | None) -> list[Declaration]:
    return [_declarations(part)[0] for part in (text or "").split(",") if part.strip()]


def _directives(text: str) -> dict[str, list[int]]:
    found = re.findall(r"\.(\w+)([\d\s,]*)", text)
    return {name: [int(n) for n in re.findall(r"\d+", numbers)] for name, numbers in found}


def _declarations(text: str) -> list[Declaration]:
    words, align, at = [], 0, 0
    while match := _QUALIFIER.match(text, at):
        at = match.end()
        if match[2]:
            words.append(match[2])
        elif match[1] and "ptr" not in words:  # after .ptr, the alignment is the target's
            align = int(match[1])
    spaces = [word for word in words if word in _SPACES]
    types = [word for word in words if word in TYPES]
    others = set(words) - {*spaces, *types, "visible", "extern", "weak", "common", "ptr"}
    if others or not spaces or len(types) != 1:
        raise Unsupported(f"the declaration `{' '.join(text.split())[:100]}`")

    names, _, values = re.sub(r"\s", "", text[at:]).partition("=")
    initial = re.findall(r"[^{},]+", values)
    declarations = []
    for name, numbered, extents in _DECLARATOR.findall(names):
        sizes = [int(size or len(initial)) for size in re.findall(r"\[(\d*)\]", extents)]
        declarations.append(
            Declaration(
                space=spaces[0],
                type=types[0],
                name=name,
                align=align or max(bits(types[0]) // 8, 1),
                count=int(numbered) if numbered else math.prod(sizes),
                numbered=bool(numbered),
                extern="extern" in words,
                initial=initial,
            )
        )
    return declarations
