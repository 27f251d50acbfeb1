"""Jinja's sandbox, with limits on time and memory.

A thread cannot be interrupted, so the template checks itself: each loop, call, filter and operator
first pays, from an allowance, for about as many characters as it is going to make. The same hooks
keep track of which characters the template wrote itself (see `provenance.py`).
"""

import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MappingView, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce, wraps
from operator import add
from typing import Any

from jinja2 import Template, TemplateError, nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from baton.frontend.text.templates import provenance
from baton.frontend.text.templates.provenance import Traced

MAX_CHARACTERS = 128 << 20  # Of all the text that one rendering makes, kept or not.
_ITEM_SIZE = 16  # What a list's item or a loop's turn counts as.
_TRACED_SIZE = 200  # What a traced string takes, besides its characters.
_LOOP_FIELDS = frozenset({"first", "last", "index", "index0"})
_TEXT_TYPES = frozenset({str, Traced})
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
        self.num_traced = 0  # Of the strings that have been paid for.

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
        if isinstance(value, (str, bytes)):
            self.spend(len(value))
            self.num_traced += type(value) is not str and provenance.is_traced(value)
            return len(value)
        self.spend(_ITEM_SIZE)
        if isinstance(value, Namespace):
            value = value._Namespace__attrs
        if isinstance(value, dict):
            value = value.items()
        parts = value if isinstance(value, (list, tuple, MappingView)) else ()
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
    intercepted_binops = frozenset({"*", "**", "%"})

    def compile_metered(self, source: str) -> Template:
        """Call it once, after adding filters."""
        self.filters = {name: _metered(name, each) for name, each in self.filters.items()}
        self.filters |= {"_counted": _counted, "_added": _added, "_printed": _printed}
        del self.globals["lipsum"]
        tree = _Meters(self).visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        spend, kept = _allowance.get().spend, []
        for piece in pieces:
            spend(len(piece))
            kept.append(piece)
        return provenance.concat(kept)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja's checks take most of a rendering's time, and these two cases need none."""
        if type(obj) is dict and attribute in obj and not hasattr(obj, attribute):
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_FIELDS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        size = _size(left) + _size(right)
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MAX_INTEGER_BITS:
                raise TemplateError(f"it made a number of over {_MAX_INTEGER_BITS} bits")
        elif operator == "*" and isinstance(count := right if _size(left) else left, int):
            size *= max(0, count)
        elif operator == "%" and isinstance(left, str):
            _pay_for(operator, left, [right])
        _allowance.get().spend(size)
        result = (run := self.binop_table[operator])(left, right)
        return (
            _followed(operator, result, [left, right], run) if isinstance(result, str) else result
        )

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # As the sandbox wraps `str.format`.
        name, owner = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        _allowance.get().spend(_ITEM_SIZE)
        call = partial(super().call, context)
        if not (isinstance(owner, (str, bytes, int)) or name in _OUR_FUNCTIONS):
            return call(function, *args, **kwargs)
        args = tuple(map(_unwound, args))
        named = {key: value for key, value in kwargs.items() if not key.startswith("_")}
        has_own = _pay_for(name, owner, [*args, *named.values()])
        result = call(function, *args, **kwargs)
        if not (has_own and isinstance(owner, str)):
            return result

        def run(subject: str, *given: Any) -> Any:
            return _apply(partial(call, self.getattr(subject, name)), named, *given)

        return _followed(name, result, [owner, *args, *named.values()], run)


class _Meters(NodeTransformer):
    """Puts a filter where Jinja has no hook: in loops, for `+`, `~` and output, and around slices.

    Jinja would compile a text of the template's into a plain string, so the environment keeps it.
    """

    def __init__(self, environment: Sandbox) -> None:
        self._environment = environment

    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        return self._own(node.value) if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        return self._own(node.data)

    def _own(self, text: str) -> nodes.Node:
        name = f"_text_{len(vars(self._environment))}"
        setattr(self._environment, name, provenance.own(text))
        return nodes.EnvironmentAttribute(name, lineno=1)

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = node.nodes and [_through("_printed", *node.nodes)]
        return node

    def visit_Add(self, node: nodes.Expr) -> nodes.Node:
        """`a + b + c` is one call."""
        terms = []
        while isinstance(node, nodes.Add):
            terms.append(node.right)
            node = node.left
        return _through("_added", *map(self.visit, [node, *reversed(terms)]))

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(
            0, nodes.ExprStmt(_through("_counted", nodes.Const(0)), lineno=node.lineno)
        )
        node.test = node.test and _through("_counted", node.test)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _through("_printed", *node.nodes)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        if isinstance(node.arg, nodes.Const):  # A key is only looked up.
            node.node = self.visit(node.node)
            return node
        self.generic_visit(node)
        return _through("_counted", node) if isinstance(node.arg, nodes.Slice) else node


def _through(name: str, node: nodes.Node, *more: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, list(more), [], None, None, lineno=node.lineno or 1)


def _counted(value: Any) -> Any:
    size = len(value) if isinstance(value, (str, list)) else 0
    _allowance.get().spend(_ITEM_SIZE + size * (2 if type(value) is Traced else 1))
    return value


def _added(*terms: Any) -> Any:
    if _TEXT_TYPES.issuperset(map(type, terms)):  # Most of what templates do.
        _allowance.get().spend(sum(map(len, terms)))
        return provenance.concat(terms)
    return reduce(_add, terms)


def _add(left: Any, right: Any) -> Any:
    _allowance.get().spend(_size(left) + _size(right))
    result = left + right
    return _followed("+", result, [left, right], add) if isinstance(result, str) else result


def _printed(*values: Any) -> str:
    if len(values) == 1 and type(values[0]) in _TEXT_TYPES:
        return values[0]  # type: ignore[no-any-return]
    texts = [each if isinstance(each, str) else _string(each) for each in values]
    _allowance.get().spend(sum(map(len, texts)))
    return provenance.concat(texts)


def _string(value: Any) -> str:
    """A number counts as the template's own, as in `<|image_{{ loop.index }}|>`."""
    if type(value) is int:
        return provenance.own(str(value))
    has_own = _pay_for("string", value, [])
    return str(_followed("string", str(value), [value], str) if has_own else value)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Such a filter's value comes second.

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        if name in _SHALLOW:
            is_copied = name in _LISTING and isinstance(args[first], Sized)
            _allowance.get().spend(_ITEM_SIZE * (len(args[first]) if is_copied else 1))
            return function(*args, **kwargs)
        args = tuple(map(_unwound, args))
        inputs = [*args[first:], *kwargs.values()]
        has_own = _pay_for(name, inputs[0], inputs[1:]) or type(inputs[0]) is int
        result = function(*args, **kwargs)
        if not has_own or result is inputs[0]:
            return result
        run = partial(_apply, partial(function, *args[:first]), kwargs)
        return _followed(name, result, inputs, run)

    return metered


def _apply(function: Callable[..., Any], names: Collection[str], *given: Any) -> Any:
    """The last arguments go by these names."""
    cut = len(given) - len(names)
    return function(*given[:cut], **dict(zip(names, given[cut:], strict=True)))


def _followed(name: str, result: Any, inputs: list[Any], run: Callable[..., Any]) -> Any:
    if not isinstance(result, (str, list, tuple)):
        return result
    subject, num_pieces = inputs[0], 0
    if isinstance(subject, str) and provenance.is_traced(subject):
        num_pieces = len(result) if isinstance(result, list) else 0
        if name == "replace" and isinstance(inputs[1], str):
            num_pieces = subject.count(inputs[1])
    _allowance.get().spend(len(result) + _TRACED_SIZE * num_pieces)
    return provenance.follow(name, result, inputs, run)


def _pay_for(name: str, subject: Any, arguments: list[Any]) -> bool:
    """For a filter or a method: all that it is given, and what it may make of that.

    Returns whether the template wrote any of it.
    """
    allowance = _allowance.get()
    num_traced = allowance.num_traced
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
    return allowance.num_traced > num_traced


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    return 4 * len(value) if isinstance(value, list | tuple) else 0  # A pointer, in characters.


def _unwound(value: Any) -> Any:
    """A lazy sequence as a list, so that it can be measured."""
    is_lazy = isinstance(value, Iterator) and not isinstance(value, LoopContext)
    return list(value) if is_lazy else value
