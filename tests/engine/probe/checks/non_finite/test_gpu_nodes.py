"""The nodes of ops that only a GPU has. Each op is lent a CPU kernel, so its node is real."""

import pytest
import torch
from torch import nn

from tests.support.watching import watching

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def lend():
    """`compute` gives the op's first results. The rest are as empty as their types allow."""
    library = torch.library.Library("aten", "IMPL")

    def lend_to(op, compute):
        def kernel(*args, **options):
            results = compute(*args)
            rest = op.default._schema.returns[len(results) :]
            return *results, *(torch.empty(0) if str(r.type) == "Tensor" else 0 for r in rest)

        library.impl(op.default, kernel, "CPU")
        return op

    yield lend_to
    library._destroy()


def attend(query, key, value, *_):
    scores = query @ key.mT
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def finding_of(loss_of):
    """The pass is given up at its start, since no kernel is lent to the ops' backwards."""
    with watching() as run:
        loss = loss_of()
        loss.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
    (finding,) = run.findings
    return finding


@pytest.mark.parametrize(
    ("kernel", "rest"), [("flash", ()), ("efficient", (None, True)), ("cudnn", (None, True))]
)
def test_scores_that_overflow_are_blamed_on_the_attention(lend, kernel, rest):
    op = lend(getattr(aten, f"_scaled_dot_product_{kernel}_attention"), attend)
    x = nn.Parameter(torch.full((1, 1, 4, 8), 1e20))
    finding = finding_of(lambda: op(x * 2, x * 3, x * 4, *rest)[0].sum())
    assert (finding.op, finding.certainty) == (op.__name__.lstrip("_"), "inferred")


def test_cudnns_batch_norm_is_blamed_and_remedied_as_the_cpus_is(lend):
    def normalize(x, *_):
        scale = x.var(0).rsqrt()
        return (x - x.mean(0)) * scale, x.mean(0), scale

    op = lend(aten.cudnn_batch_norm, normalize)
    x, weight = nn.Parameter(torch.ones(4, 2)), nn.Parameter(torch.ones(2))
    finding = finding_of(lambda: op(x * 2, weight, weight, None, None, True, 0.1, 0.0)[0].sum())
    assert (finding.op, finding.certainty) == ("cudnn_batch_norm", "exact")
    assert "a positive eps" in finding.remedy
