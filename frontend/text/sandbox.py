"""Jinja's sandbox, with limits on time and memory.

A thread cannot be interrupted, so the template checks itself: each loop, call, filter and operator
first pays, from an allowance, for about as many characters as it is going to make.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import Template, TemplateError, nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_CHARACTERS = 128 << 20  # Of all the text that one rendering makes, kept or not.
_ITEM_SIZE = 16  # What a list's item or a loop's turn counts as.
_MAX_INTEGER_BITS = 1 << 16

# Filters that pass items along, and never turn a list into text.
_SHALLOW = frozenset(
    [
        "attr",
        "count",
        "d",
        "default",
        "dictsort",
        "first",
        "items",
        "last",
        "length",
        "list",
        "map",
        "max",
        "min",
        "random",
        "reject",
        "rejectattr",
        "reverse",
        "select",
        "selectattr",
        "sort",
        "unique",
    ]
)
_LISTING = frozenset({"list", "sort"})
# Filters and methods whose result grows with a number that they are given...
_PADDING = frozenset(["batch", "center", "ljust", "rjust", "slice", "to_bytes", "zfill"])
# ...or with an argument that they put in at many places.
_INSERTING = frozenset(["expandtabs", "indent", "tojson", "translate", "wordwrap"])
_FORMATTING = frozenset({"format", "format_map", "%", "_now"})
_OUR_FUNCTIONS = frozenset({"_now", "_refuse"})  # As `template.py` names them. They make text.


class _Allowance:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._characters = seconds, MAX_CHARACTERS
        self._deadline, self._began = time.monotonic() + seconds, time.thread_time()

    def spend(self, num_characters: int) -> None:
        self._characters -= num_characters
        if self._characters < 0:
            raise TemplateError(f"it made more than the limit of {MAX_CHARACTERS:,} characters")
        # The thread's own time decides, so that a busy machine refuses nothing. It is dear to read.
        if (now := time.monotonic()) > self._deadline:
            left_s = self._seconds - (time.thread_time() - self._began)
            if left_s <= 0:
                raise TemplateError(f"it ran past the limit of {self._seconds:.3g} s")
            self._deadline = now + left_s

    def spend_on_text_of(self, value: Any) -> int:
        """A list may hold one long string a million times over, at no cost until it is printed."""
        if isinstance(value, str | bytes):
            self.spend(len(value))
            return len(value)
        self.spend(_ITEM_SIZE)
        if isinstance(value, Namespace):
            value = value._Namespace__attrs
        if isinstance(value, dict):
            value = value.items()
        parts = value if isinstance(value, list | tuple | MappingView) else ()
        return _ITEM_SIZE + sum(map(self.spend_on_text_of, parts))  # type: ignore[arg-type]


# Unset while a template is compiled, so Jinja's attempts to compute constants fail and are put off.
_allowance: ContextVar[_Allowance] = ContextVar("allowance")


@contextmanager
def allowing(seconds: float) -> Iterator[None]:
    """Render inside this. Past a limit, rendering raises `TemplateError`."""
    token = _allowance.set(_Allowance(seconds))
    try:
        yield
    finally:
        _allowance.reset(token)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def compile_metered(self, source: str) -> Template:
        """Call it once, after adding filters."""
        self.filters = {name: _metered(name, each) for name, each in self.filters.items()}
        self.filters["_counted"] = _counted
        self.finalize = _printed
        del self.globals["lipsum"]
        tree = _Meters().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        spend, kept = _allowance.get().spend, []
        for piece in pieces:
            spend(len(piece))
            kept.append(piece)
        return "".join(kept)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and type(left) is type(right) is str:  # Most of what templates do.
            _allowance.get().spend(len(left) + len(right))
            return left + right
        size = _size(left) + _size(right)
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MAX_INTEGER_BITS:
                raise TemplateError(f"it made a number of over {_MAX_INTEGER_BITS} bits")
        elif operator == "*" and isinstance(count := right if _size(left) else left, int):
            size *= max(0, count)
        elif operator == "%" and isinstance(left, str):
            _pay_for(operator, left, [right])
        _allowance.get().spend(size)
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # As the sandbox wraps `str.format`.
        name, owner = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        if isinstance(owner, str | bytes | int) or name in _OUR_FUNCTIONS:
            args = tuple(map(_unwound, args))
            given = [value for key, value in kwargs.items() if not key.startswith("_")]
            _pay_for(name, owner, [*args, *given])
        _allowance.get().spend(_ITEM_SIZE)
        return super().call(context, function, *args, **kwargs)


class _Meters(NodeTransformer):
    """Puts a filter where Jinja has no hook: in loops, around `~` and around slices."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(
            0, nodes.ExprStmt(_through("_counted", nodes.Const(0)), lineno=node.lineno)
        )
        node.test = node.test and _through("_counted", node.test)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_through("string", each) for each in node.nodes]
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _through("_counted", node) if isinstance(node.arg, nodes.Slice) else node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno or 1)


def _counted(value: Any) -> Any:
    _allowance.get().spend(_ITEM_SIZE + (len(value) if isinstance(value, str | list) else 0))
    return value


def _printed(value: Any) -> Any:
    if not isinstance(value, str):
        _allowance.get().spend_on_text_of(value)
    return value


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Such a filter's value comes second.

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        if name in _SHALLOW:
            is_copied = name in _LISTING and isinstance(args[first], Sized)
            _allowance.get().spend(_ITEM_SIZE * (len(args[first]) if is_copied else 1))
        else:
            args = tuple(map(_unwound, args))
            _pay_for(name, args[first], [*args[first + 1 :], *kwargs.values()])
        return function(*args, **kwargs)

    return metered


def _pay_for(name: str, subject: Any, arguments: list[Any]) -> None:
    """For a filter or a method: all that it is given, and what it may make of that."""
    allowance = _allowance.get()
    size = allowance.spend_on_text_of(subject)
    sizes = [allowance.spend_on_text_of(each) for each in arguments]
    number = max([0, *(each for each in arguments if isinstance(each, int))])
    if name in _PADDING:
        allowance.spend(number * _ITEM_SIZE)
    elif name in _INSERTING:
        widths = (s for s, a in zip(sizes, arguments, strict=True) if isinstance(a, str | Mapping))
        places = subject.count("\n") + 1 if name == "indent" and isinstance(subject, str) else size
        allowance.spend(places * max([number, *widths]))
    elif name == "replace" and len(arguments) > 1:
        is_text = isinstance(subject, str) and isinstance(arguments[0], str)
        allowance.spend((subject.count(arguments[0]) if is_text else size) * sizes[1])
    elif name == "join" and arguments:  # The filter and the method take theirs in opposite orders.
        both = subject, arguments[0]
        allowance.spend(
            len(subject) * len(arguments[0]) if all(isinstance(each, Sized) for each in both) else 0
        )
    elif name in _FORMATTING:
        pattern = str(arguments if subject is None else subject)
        numbers = map(int, re.findall(r"[%{][^%{}\d]{0,40}(\d{1,18})", pattern))
        is_width_given = re.search(r"%[^a-z]*\*|:[^}]*{", pattern)
        fields = pattern.count("%") + pattern.count("{")
        allowance.spend(sum(numbers) + fields * (sum(sizes) + (number if is_width_given else 0)))


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    return 4 * len(value) if isinstance(value, list | tuple) else 0  # A pointer, in characters.


def _unwound(value: Any) -> Any:
    """A lazy sequence as a list, so that it can be measured."""
    is_lazy = isinstance(value, Iterator) and not isinstance(value, LoopContext)
    return list(value) if is_lazy else value
