"""A weight that was bad before any update."""

import inspect

from torch import Tensor

from ....records.autograd import NonFinite
from ....records.base import Place
from ...script import syntax
from ...script.frames import is_user_file, place_at
from ...tensors.non_finite import summarize
from ...training.parameters import Param


def initial_weight(param: Param, tensor: Tensor) -> NonFinite:
    return NonFinite(
        phase="input",
        certainty="exact",
        culprit="weight",
        weight=param.id,
        place=_where_made(param),
        output=summarize(tensor, "weight"),
    )


def _where_made(param: Param) -> Place | None:
    owner = param.owner and param.owner()
    code = getattr(inspect.unwrap(inspect.getattr_static(owner, "__init__")), "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return None
    scope = syntax.scope_at(code.co_filename, code.co_firstlineno)
    writes = syntax.writes(scope, f"self.{param.attribute}") if scope else []
    return place_at(code.co_filename, writes[-1].statement.lineno) if writes else None
