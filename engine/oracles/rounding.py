"""Arithmetic that carries, beside each value, how far a correct optimizer may round away from it.

An oracle is an ordinary formula over `Rounded` arrays, and its tolerance falls out of the formula.
Each operation is charged a whole machine epsilon, twice what one rounding costs, which leaves room
for kernels that round a scalar factor or order the operations differently.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

Array = NDArray[np.float64]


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


class Rounded(NDArrayOperatorsMixin):
    """Exact values and a bound on their error. An infinite bound means that nothing is known."""

    __slots__ = ("error", "precision", "value")

    def __init__(self, value: Any, error: Any = 0.0, precision: Precision = FLOAT32) -> None:
        self.value = value
        self.error = error
        self.precision = precision

    def widened(self, slack: Any) -> "Rounded":
        return Rounded(self.value, self.error + slack, self.precision)

    def unknown_where(self, unsure: Any) -> "Rounded":
        return self.widened(np.where(unsure, np.inf, 0.0))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or ufunc not in _OPERATIONS:
            raise TypeError(f"an oracle works element by element, without numpy.{ufunc.__name__}")
        # `out` is ignored, so `x *= 2` rebinds the name and leaves the inputs as they were.
        return _OPERATIONS[ufunc](*map(lift, inputs))

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function not in _FUNCTIONS or options:
            name = function.__name__
            raise TypeError(f"an oracle works element by element, without numpy.{name}")
        return _FUNCTIONS[function](*map(lift, inputs))

    def __bool__(self) -> bool:
        raise TypeError("an oracle chooses between elements with numpy.where, not with `if`")


def lift(number: Any) -> Rounded:
    return number if isinstance(number, Rounded) else Rounded(np.float64(number))


def _joint(a: Rounded, b: Rounded) -> Precision:
    return a.precision if a.precision.eps >= b.precision.eps else b.precision


def _add(a: Rounded, b: Rounded) -> Rounded:
    precision = _joint(a, b)
    rounding = precision.eps * (abs(a.value) + abs(b.value)) + precision.smallest
    return Rounded(a.value + b.value, a.error + b.error + rounding, precision)


def _negative(a: Rounded) -> Rounded:
    return Rounded(-a.value, a.error, a.precision)


def _multiply(a: Rounded, b: Rounded) -> Rounded:
    if a.value.ndim < b.value.ndim:
        a, b = b, a
    precision = _joint(a, b)
    # A scalar factor is itself cast, and a small learning rate is subnormal in float16.
    b_error = b.error if b.value.ndim else b.error + precision.smallest
    size = abs(b.value)
    error = abs(a.value) * (b_error + precision.eps * size) + a.error * (size + b_error)
    return Rounded(a.value * b.value, error + precision.smallest, precision)


def _divide(a: Rounded, b: Rounded) -> Rounded:
    precision = _joint(a, b)
    value = a.value / b.value
    size = abs(value)
    least_divisor = np.maximum(abs(b.value) - b.error, 0.0)
    error = (a.error + size * b.error + precision.smallest * least_divisor) / least_divisor
    return Rounded(value, error + precision.eps * size, precision)


def _power(a: Rounded, exponent: Rounded) -> Rounded:
    if exponent.value.ndim:
        raise TypeError("an oracle's exponents are plain numbers")
    value = a.value**exponent.value
    size = abs(a.value)
    high, low = (size + a.error) ** exponent.value, np.maximum(size - a.error, 0) ** exponent.value
    error = np.maximum(abs(high - abs(value)), abs(low - abs(value)))
    error = error + a.precision.eps * abs(value) + a.precision.smallest
    # A root hides an overflow: the kernel divides by Inf and stores something finite.
    return Rounded(
        value, np.where(size + a.error > a.precision.largest, np.inf, error), a.precision
    )


def _sign(a: Rounded) -> Rounded:
    return Rounded(np.sign(a.value), 2.0 * (abs(a.value) < a.error), a.precision)


def _greater(a: Rounded, b: Rounded, or_equal: bool = False) -> Rounded:
    """1 or 0, with an error of 1 where rounding could decide."""
    gap = a.value - b.value
    holds = gap >= 0 if or_equal else gap > 0
    return Rounded(1.0 * holds, 1.0 * (abs(gap) < a.error + b.error), _joint(a, b))


def where(condition: Rounded, a: Rounded, b: Rounded) -> Rounded:
    holds = condition.value != 0
    either = abs(a.value - b.value) + a.error + b.error
    error = np.where(condition.error > 0, either, np.where(holds, a.error, b.error))
    return Rounded(np.where(holds, a.value, b.value), error, _joint(a, b))


def maximum(a: Rounded, b: Rounded) -> Rounded:
    precision = _joint(a, b)
    value = np.maximum(a.value, b.value)
    error = np.maximum(a.error, b.error) + precision.eps * abs(value) + precision.smallest
    return Rounded(value, error, precision)


def _minimum(a: Rounded, b: Rounded) -> Rounded:
    return _negative(maximum(_negative(a), _negative(b)))


_OPERATIONS: dict[np.ufunc, Callable[..., Rounded]] = {
    np.add: _add,
    np.subtract: lambda a, b: _add(a, _negative(b)),
    np.negative: _negative,
    np.multiply: _multiply,
    np.divide: _divide,
    np.power: _power,
    np.sqrt: lambda a: _power(a, lift(0.5)),
    np.square: lambda a: _multiply(a, a),
    np.absolute: lambda a: Rounded(abs(a.value), a.error, a.precision),
    np.sign: _sign,
    np.greater: _greater,
    np.greater_equal: lambda a, b: _greater(a, b, or_equal=True),
    np.less: lambda a, b: _greater(b, a),
    np.less_equal: lambda a, b: _greater(b, a, or_equal=True),
    np.maximum: maximum,
    np.minimum: _minimum,
}
_FUNCTIONS: dict[Any, Callable[..., Rounded]] = {
    np.where: where,
    np.clip: lambda a, low, high: _minimum(maximum(a, low), high),
    np.zeros_like: lambda a: Rounded(np.zeros_like(a.value), 0.0, a.precision),
}
