"""Arithmetic that carries, beside each value, how far a correct optimizer may round away from it.

An oracle is an ordinary formula over `Rounded` arrays, and its tolerance falls out of the formula.
Each operation is charged a whole machine epsilon, twice what one rounding costs, which leaves room
for kernels that round a scalar factor or order the operations differently.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from . import arrays
from .arrays import is_array, sum_of_products


class Precision(NamedTuple):
    eps: float
    smallest: float  # anything below may become zero
    largest: float


# The wide formats may flush subnormals. float16 lives on them, and keeps them.
FLOAT32 = Precision(2.0**-23, 2.0**-126, 3.4e38)
PRECISIONS = {
    "float64": FLOAT32,  # PyTorch keeps step counts and step sizes in float32 even then
    "float32": FLOAT32,
    "bfloat16": Precision(2.0**-7, 2.0**-126, 3.3e38),
    "float16": Precision(2.0**-10, 2.0**-24, 65504.0),
}


def coarsest(precisions: Iterable[Precision]) -> Precision:
    eps, smallest, largest = zip(*precisions, strict=True)
    return Precision(max(eps), max(smallest), min(largest))


class Rounded:
    """Exact values and a bound on their error. An infinite bound means that nothing is known.

    Each of the two is an array or a plain number. The methods are named as a tensor's are.
    """

    __slots__ = ("_size", "error", "precision", "value")

    def __init__(self, value: Any, error: Any = 0.0, precision: Precision = FLOAT32) -> None:
        self.value = value
        self.error = error
        self.precision = precision
        self._size = None

    @property
    def size(self) -> Any:
        """The absolute value, which most operations need."""
        if self._size is None:
            self._size = abs(self.value)
        return self._size

    def widened(self, slack: Any) -> "Rounded":
        return Rounded(self.value, self.error + slack, self.precision)

    def unknown_where(self, unsure: Any) -> "Rounded":
        return Rounded(self.value, arrays.where(unsure, math.inf, self.error), self.precision)

    def __add__(self, other: Any) -> "Rounded":
        other = lift(other)
        return _sum(self.value + other.value, self, other)

    def __sub__(self, other: Any) -> "Rounded":
        other = lift(other)
        return _sum(self.value - other.value, self, other)

    def __neg__(self) -> "Rounded":
        return Rounded(-self.value, self.error, self.precision)

    def __mul__(self, other: Any) -> "Rounded":
        a, b = self, lift(other)
        if is_array(b.value) and not is_array(a.value):
            a, b = b, a
        result = Rounded(a.value * b.value, 0.0, _joint(a, b))
        eps, smallest, _ = result.precision
        # A scalar factor is itself cast, and a small learning rate is subnormal in float16.
        b_error = b.error if is_array(b.value) else b.error + smallest
        result.error = sum_of_products(
            smallest, (eps, result.size), (a.size, b_error), (a.error, b.size + b_error)
        )
        return result

    def __truediv__(self, other: Any) -> "Rounded":
        other = lift(other)
        result = Rounded(arrays.divide(self.value, other.value), 0.0, _joint(self, other))
        eps, smallest, _ = result.precision
        spread = sum_of_products(0.0, (1.0, self.error), (result.size, other.error))
        carried = arrays.divide(spread, arrays.positive_part(other.size - other.error))
        result.error = sum_of_products(smallest, (eps, result.size), (1.0, carried))
        return result

    def __pow__(self, other: Any) -> "Rounded":
        exponent = lift(other).value
        if is_array(exponent):
            raise TypeError("an oracle's exponents are plain numbers")
        result = Rounded(arrays.power(self.value, exponent), 0.0, self.precision)
        eps, smallest, largest = self.precision
        low, high = arrays.positive_part(self.size - self.error), self.size + self.error
        gaps = (abs(arrays.power(end, exponent) - result.size) for end in (low, high))
        error = sum_of_products(smallest, (eps, result.size), (1.0, arrays.maximum(*gaps)))
        # A root hides an overflow: the kernel divides by Inf and stores something finite.
        result.error = arrays.where(high > largest, math.inf, error)
        return result

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Any) -> "Rounded":
        return lift(other) - self

    def __rtruediv__(self, other: Any) -> "Rounded":
        return lift(other) / self

    def __rpow__(self, other: Any) -> "Rounded":
        return lift(other) ** self

    def __gt__(self, other: Any) -> "Rounded":
        return _greater(self, lift(other))

    def __ge__(self, other: Any) -> "Rounded":
        return _greater(self, lift(other), or_equal=True)

    def __lt__(self, other: Any) -> "Rounded":
        return lift(other) > self

    def __le__(self, other: Any) -> "Rounded":
        return lift(other) >= self

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("an oracle compares elements with < and >, not with == or !=")

    def __bool__(self) -> NoReturn:
        raise TypeError("an oracle chooses between elements with `where`, not with `if`")

    def __abs__(self) -> "Rounded":
        return Rounded(self.size, self.error, self.precision)

    def abs(self) -> "Rounded":
        return abs(self)

    def sqrt(self) -> "Rounded":
        return self**0.5

    def square(self) -> "Rounded":
        return self * self

    def sign(self) -> "Rounded":
        error = arrays.where(self.size < self.error, 2.0, 0.0)
        return Rounded(arrays.sign(self.value), error, self.precision)

    def maximum(self, other: Any) -> "Rounded":
        other = lift(other)
        result = Rounded(arrays.maximum(self.value, other.value), 0.0, _joint(self, other))
        eps, smallest, _ = result.precision
        carried = arrays.maximum(self.error, other.error)
        result.error = sum_of_products(smallest, (eps, result.size), (1.0, carried))
        return result

    def minimum(self, other: Any) -> "Rounded":
        return -(-self).maximum(-lift(other))

    def clamp(self, min: Any = None, max: Any = None) -> "Rounded":
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def where(self, condition: "Rounded", other: Any) -> "Rounded":
        other, holds = lift(other), condition.value
        either = abs(self.value - other.value) + self.error + other.error
        chosen = arrays.where(holds, self.error, other.error)
        error = arrays.where(condition.error > 0, either, chosen)
        return Rounded(arrays.where(holds, self.value, other.value), error, _joint(self, other))

    # numpy hands its functions over to these two, so the user's oracle may be written with them.

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> "Rounded":
        # `out` is ignored, which leaves the inputs as they were.
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _numpy_function(name)(*map(lift, inputs))

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> "Rounded":
        if options:
            raise TypeError(f"an oracle calls numpy.{function.__name__} with no keywords")
        return _numpy_function(function.__name__)(*map(lift, inputs))


def lift(number: Any) -> Rounded:
    return number if isinstance(number, Rounded) else Rounded(float(number))


def _joint(a: Rounded, b: Rounded) -> Precision:
    return a.precision if a.precision.eps >= b.precision.eps else b.precision


def _sum(value: Any, a: Rounded, b: Rounded) -> Rounded:
    eps, smallest, _ = precision = _joint(a, b)
    error = sum_of_products(smallest, (eps, a.size), (eps, b.size), (1.0, a.error), (1.0, b.error))
    return Rounded(value, error, precision)


def _greater(a: Rounded, b: Rounded, or_equal: bool = False) -> Rounded:
    """1 or 0, with an error of 1 where rounding could decide."""
    gap = a.value - b.value
    holds, is_unsure = gap >= 0 if or_equal else gap > 0, abs(gap) < a.error + b.error
    return Rounded(arrays.where(holds, 1.0, 0.0), arrays.where(is_unsure, 1.0, 0.0), _joint(a, b))


_BY_NUMPY_NAME: dict[str, Callable[..., Rounded]] = {
    "add": Rounded.__add__,
    "subtract": Rounded.__sub__,
    "negative": Rounded.__neg__,
    "multiply": Rounded.__mul__,
    "divide": Rounded.__truediv__,
    "power": Rounded.__pow__,
    "greater": Rounded.__gt__,
    "greater_equal": Rounded.__ge__,
    "less": Rounded.__lt__,
    "less_equal": Rounded.__le__,
    "absolute": Rounded.abs,
    "sqrt": Rounded.sqrt,
    "square": Rounded.square,
    "sign": Rounded.sign,
    "maximum": Rounded.maximum,
    "minimum": Rounded.minimum,
    "clip": Rounded.clamp,
    "where": lambda condition, a, b: a.where(condition, b),
    "zeros_like": lambda a: Rounded(arrays.where(a.value, 0.0, 0.0), 0.0, a.precision),
}


def _numpy_function(name: str) -> Callable[..., Rounded]:
    if name not in _BY_NUMPY_NAME:
        raise TypeError(f"an oracle works element by element, without numpy.{name}")
    return _BY_NUMPY_NAME[name]
