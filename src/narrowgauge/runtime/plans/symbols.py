"""Integers that remember how they were computed, so that one trace serves other sizes.

Arithmetic builds an expression. Whatever needs the value (a comparison, a hash, an index) gets that of the
traced call, and leaves a guard, which a later call must pass to use the plan.
"""

import math
import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{"+": operator.add, "-": operator.sub, "//": operator.floordiv, "%": operator.mod},
    **{"|": operator.or_, "&": operator.and_, "<<": operator.lshift, ">>": operator.rshift},
    **{"<": operator.lt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne, "min": min, "max": max},
    "*": lambda *factors: math.prod(factors),
}


class Refused(Exception):
    """The traced call did something that a plan cannot repeat."""


class Guard(NamedTuple):
    comparison: str
    left: "int | Symbol"
    right: "int | Symbol"


@dataclass
class Table:
    """A trace's symbols, each expression once, and its guards in the order that they arose."""

    symbols: dict[tuple[Any, ...], "Symbol"] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    is_open: bool = True

    def leaf(self, source: str, value: int, low: float = 0, multiple: int = 1, is_late: bool = False) -> Any:
        """`source` is the Python that reads it."""
        symbol = Symbol(self, len(self.symbols), source, (), value, low, multiple, is_late)
        return self.symbols.setdefault((source,), symbol)

    def node(self, operation: str, *operands: Any) -> "Symbol":
        key = (operation, *[(x.number,) if type(x) is Symbol else x for x in operands])
        if key not in self.symbols:
            value = OPERATIONS[operation](*map(value_of, operands))
            multiples = [x.multiple if type(x) is Symbol else x for x in operands]
            multiple = {"*": math.prod(multiples), "+": math.gcd(*multiples)}.get(operation, 1)
            facts = (_bound(operation, operands), multiple, any(map(is_late, operands)))
            self.symbols[key] = Symbol(self, len(self.symbols), operation, operands, value, *facts)
        return self.symbols[key]


def _operators(function: Callable[..., Any], *leading: Any) -> tuple[Any, Any]:
    """The method, and its reflection."""

    def apply(a: Any, b: Any) -> Any:
        if not (isinstance(a, int | float | Symbol) and isinstance(b, int | float | Symbol)):
            return NotImplemented
        if isinstance(a, float) or isinstance(b, float):
            a, b = (int(x) if type(x) is Symbol else x for x in (a, b))
        return function(*leading, _current(a), _current(b))

    return apply, lambda a, b: apply(b, a)


def _compute(operation: str, a: Any, b: Any) -> Any:
    if type(a) is not Symbol and type(b) is not Symbol:
        return OPERATIONS[operation](a, b)
    table = (a if type(a) is Symbol else b).table
    if operation == "*":
        (left, m), (right, n) = _factors(a), _factors(b)
        return _product(table, left + right, m * n)
    if operation == "-" and (a is b or type(b) is not Symbol):
        return 0 if a is b else a + -b
    if operation in ("+", "|") and type(a) is not Symbol:
        a, b = b, a
    if operation in ("+", "|") and type(b) is not Symbol:
        if b == 0:
            return a
        if operation == a.operation == "+" and type(a.operands[1]) is not Symbol:
            return a.operands[0] + (a.operands[1] + b)
    if operation in ("//", "%") and b != 0:
        (above, m), (below, n) = _factors(a), _factors(b)
        rest = [x.number for x in above]
        if m % n == 0 and all(x.number in rest and not rest.remove(x.number) for x in below):  # type: ignore[func-returns-value]
            by_number = {x.number: x for x in above}
            return _product(table, [by_number[i] for i in rest], m // n) if operation == "//" else 0
        if operation == "%" and type(b) is not Symbol and (rest := _without_multiples(a, b)) is not a:
            return rest % b
    return table.node(operation, a, b)


def _compare(comparison: str, a: Any, b: Any) -> bool:
    """`comparison` is "<" or "=="."""
    answer = OPERATIONS[comparison](value_of(a), value_of(b))
    is_certain = a is b or (type(a) is not Symbol and (type(b) is not Symbol or a < b.low))
    if not is_certain and type(b) is not Symbol:
        is_certain = b < a.low or (b == a.low and comparison == "<")
    if not is_certain:
        if is_late(a) or is_late(b):
            raise Refused("it depends on the address of a new tensor")
        symbol, other = (a, b) if type(a) is Symbol else (b, a)
        symbol.table.guards.append(Guard(comparison if answer else {"<": ">=", "==": "!="}[comparison], a, b))
        symbol.is_pinned = answer and comparison == "==" and type(other) is not Symbol
    return answer


@numbers.Integral.register
@dataclass(eq=False, repr=False, slots=True)
class Symbol:
    """Not a subclass of int, whose value C code would read without leaving a guard."""

    table: Table
    number: int
    operation: str  # or a leaf's source
    operands: tuple[Any, ...]
    value: int
    # Known of every call that passes the guards, which saves more guards.
    low: float
    multiple: int
    is_late: bool  # it follows from an allocation, which a replay makes only after its guards
    is_pinned: bool = False

    __add__, __radd__ = _operators(_compute, "+")
    __sub__, __rsub__ = _operators(_compute, "-")
    __mul__, __rmul__ = _operators(_compute, "*")
    __floordiv__, __rfloordiv__ = _operators(_compute, "//")
    __mod__, __rmod__ = _operators(_compute, "%")
    __or__, __ror__ = _operators(_compute, "|")
    __and__, __rand__ = _operators(_compute, "&")
    __lshift__, __rlshift__ = _operators(_compute, "<<")
    __rshift__, __rrshift__ = _operators(_compute, ">>")
    __truediv__, __rtruediv__ = _operators(lambda a, b: pin(a) / pin(b))
    __pow__, __rpow__ = _operators(lambda a, b: pin(a) ** pin(b))
    __lt__, __gt__ = _operators(_compare, "<")
    __ge__, __le__ = _operators(lambda a, b: not _compare("<", a, b))
    __eq__ = _operators(_compare, "==")[0]

    def __neg__(self) -> Any:
        return self * -1

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        _compare("==", _current(self), self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def bit_length(self) -> int:
        length = self.value.bit_length()
        return length if length and 1 << (length - 1) <= self < 1 << length else int(self).bit_length()


def minimum(a: int, b: int) -> int:
    """`min`, which in a trace would guard on which is the smaller."""
    return min(a, b) if type(a) is type(b) is int else _extreme("min", a, b)


def maximum(a: int, b: int) -> int:
    return max(a, b) if type(a) is type(b) is int else _extreme("max", a, b)


def value_of(x: Any) -> Any:
    return x.value if type(x) is Symbol else x


def pin(x: Any) -> Any:
    """The plain value, with a guard for each symbol in it."""
    if isinstance(x, tuple) and any(isinstance(each, Symbol | tuple) for each in x):
        return getattr(x, "_make", tuple)(map(pin, x))
    return int(x) if type(x) is Symbol else x


def is_late(x: object) -> bool:
    return type(x) is Symbol and x.is_late


def _current(x: Any) -> Any:
    """One that outlived its trace, in some cache, is only a number."""
    return x.value if type(x) is Symbol and (x.is_pinned or not x.table.is_open) else x


def _extreme(operation: str, a: Any, b: Any) -> Any:
    a, b = _current(a), _current(b)
    if operation == "max" and type(a) is Symbol and type(b) is int and a.low >= b:
        return a
    return _compute(operation, a, b)


def _factors(x: Any) -> tuple[list[Symbol], int]:
    if type(x) is not Symbol:
        return [], x
    return (list(x.operands[:-1]), x.operands[-1]) if x.operation == "*" else ([x], 1)


def _product(table: Table, factors: list[Symbol], coefficient: int) -> Any:
    """In one order, so that a stride is seen to be the product of sizes that it is."""
    if not factors or coefficient == 0:
        return coefficient
    if len(factors) == coefficient == 1:
        return factors[0]
    return table.node("*", *sorted(factors, key=lambda x: x.number), coefficient)


def _without_multiples(x: Any, modulus: int) -> Any:
    """So an address's alignment is that of its offset."""
    if (x.multiple if type(x) is Symbol else x) % modulus == 0:
        return 0
    if type(x) is Symbol and (x.operation == "+" or (x.operation == "|" and modulus & (modulus - 1) == 0)):
        a, b = (_without_multiples(each, modulus) for each in x.operands)
        return x if a is x.operands[0] and b is x.operands[1] else _compute(x.operation, a, b)
    return x


def _bound(operation: str, operands: tuple[Any, ...]) -> float:
    lows = [x.low if type(x) is Symbol else x for x in operands]
    if operation in ("+", "min", "max") or (operation == "*" and min(lows) >= 0):
        return OPERATIONS[operation](*lows)
    if operation == "-" or min(lows) < 0:
        return -math.inf
    return lows[0] // lows[1] if operation == "//" and type(operands[1]) is not Symbol else 0
