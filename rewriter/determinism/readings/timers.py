"""Values for a reading that is both a name and the start of a timer.

Spelled or converted, such a value is the first start's reading. Added to, subtracted or compared, it is this start's.
"""

from __future__ import annotations

import datetime
import operator
from collections.abc import Callable
from typing import Any


def _on_true_values(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: _Timer, other: Any) -> Any:
        operands = self.true(), other.true() if isinstance(other, _Timer) else other
        return operation(*reversed(operands)) if reflected else operation(*operands)

    return method


class _Timer:
    def first(self) -> Any:
        raise NotImplementedError

    def true(self) -> Any:
        # Methods such as `replace` make an instance that has no second value.
        return vars(self)["_true"] if vars(self) else self.first()

    __add__, __radd__ = _on_true_values(operator.add), _on_true_values(operator.add, reflected=True)
    __sub__, __rsub__ = _on_true_values(operator.sub), _on_true_values(operator.sub, reflected=True)
    __lt__, __le__ = _on_true_values(operator.lt), _on_true_values(operator.le)
    __gt__, __ge__ = _on_true_values(operator.gt), _on_true_values(operator.ge)

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No pickle names these classes."""
        return type(self.first()), (self.first(),)


class _Seconds(_Timer, float):
    def first(self) -> float:
        return float(self)


class _Nanoseconds(_Timer, int):
    def first(self) -> int:
        return int(self)


class _Moment(_Timer, datetime.datetime):
    def first(self) -> datetime.datetime:
        return datetime.datetime.combine(self.date(), self.timetz())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.first().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.first())


class _Day(_Timer, datetime.date):
    def first(self) -> datetime.date:
        return datetime.date(self.year, self.month, self.day)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.first().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.first())


CLASSES: dict[type, Any] = {float: _Seconds, int: _Nanoseconds, datetime.datetime: _Moment, datetime.date: _Day}


def both(first: Any, true: Any) -> Any:
    """Join two readings whose type is among `CLASSES`."""
    value = CLASSES[type(true)](*(first.__reduce__()[1] if isinstance(first, datetime.date) else (first,)))
    value._true = true
    return value
