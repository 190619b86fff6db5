import math
import tracemalloc

import pytest
import torch

from engine.probe.control import inspection
from engine.probe.control.inspection import PIECE_ELEMENTS, view_tensor
from tests.support.memory import Temporaries

LONG = PIECE_ELEMENTS + 77
SHAPES = [(700,), (LONG,), (LONG // 3, 7), (2, LONG), (30, 4, 5, LONG // 400), (2, 2, LONG)]


def random_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", SHAPES)
def test_figures_match_torch_however_the_tensor_is_cut(shape):
    tensor = (random_tensor(*reversed(shape)).double() + 3).permute(*reversed(range(len(shape))))
    view = view_tensor("weight", tensor)
    assert (view.shape, view.dtype, view.elements) == (list(shape), "float64", tensor.numel())
    for got, expected in [
        (view.low, tensor.min()),
        (view.high, tensor.max()),
        (view.mean, tensor.mean()),
        (view.std, tensor.std()),
        (view.norm, tensor.norm()),
    ]:
        assert got == pytest.approx(expected.item())
    assert view.histogram == tensor.histc(inspection.BINS).tolist()

    matrix = tensor.abs().reshape(shape[0] if len(shape) > 1 else 1, -1)
    (rows, columns), height, width = matrix.shape, len(view.heat), len(view.heat[0])
    lines, places = torch.arange(rows) * height // rows, torch.arange(columns) * width // columns
    cells = (lines[:, None] * width + places).flatten()
    heat = matrix.new_zeros(height * width).scatter_reduce(0, cells, matrix.flatten(), "amax")
    assert view.heat == heat.reshape(height, width).tolist()


def test_bad_values_are_counted_and_placed():
    tensor = torch.ones(240, 960)
    tensor[0, 0], tensor[239, 959], tensor[120, 5], tensor[7] = math.nan, -math.inf, math.inf, 0
    view = view_tensor("gradient", tensor)
    assert (view.nans, view.infs, view.zeros, view.low, view.high) == (1, 2, 960, 0, 1)
    bad = {
        (i, j): str(value)
        for i, row in enumerate(view.heat)
        for j, value in enumerate(row)
        if value != 1
    }
    assert bad == {(0, 0): "nan", (12, 0): "inf", (23, 95): "inf"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, lambda dense: dense.to_sparse(1)],
)
def test_a_sparse_tensor_reads_like_its_dense_twin(convert):
    dense = random_tensor(1200, PIECE_ELEMENTS // 200).relu()
    dense[::2] = 0
    sparse, expected = view_tensor("g", convert(dense)), view_tensor("g", dense)
    assert (sparse.zeros, sparse.histogram) == (expected.zeros, expected.histogram)
    assert (sparse.heat, sparse.std) == (expected.heat, pytest.approx(expected.std))


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8, torch.uint16, torch.cfloat],
)
def test_other_dtypes(dtype):
    view = view_tensor("weight", torch.tensor([0.0, 3.0, 4.0]).to(dtype))
    assert (view.zeros, view.high, view.norm) == (1, 4, pytest.approx(5))


def test_degenerate_tensors():
    scalar = view_tensor("step", torch.tensor(7))
    assert (scalar.mean, scalar.std, scalar.histogram, scalar.heat) == (7, 0, [1], [[7]])
    assert view_tensor("mask", torch.tensor([True, False])).mean == 0.5
    assert view_tensor("w", torch.tensor([3 + 4j]).conj()).high == 5
    assert view_tensor("w", torch.zeros(5).to_sparse()).zeros == 5
    for valueless in (torch.empty(0, 3), torch.empty(2, device="meta"), torch.full((2,), math.nan)):
        view = view_tensor("w", valueless)
        assert (view.low, view.mean, view.histogram) == (None, None, [])
    huge = view_tensor("w", torch.tensor([-1e308, 1e308], dtype=torch.float64))
    assert (huge.mean, huge.norm) == (0, pytest.approx(1.4142135e308))


def test_a_large_tensor_costs_little_memory_and_no_random_numbers():
    tensor = torch.nn.Parameter(random_tensor(1, 4_000)).expand(2_000, -1)
    state = torch.get_rng_state()
    tracemalloc.start()
    with Temporaries(tensor) as seen:
        view = view_tensor("weight", tensor)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(view.histogram) == 8_000_000
    assert peak_bytes < 16 * 2**20  # Python's objects alone: tracemalloc does not see tensors
    assert 0 < seen.largest_bytes <= 8 * PIECE_ELEMENTS
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_tensor_reads_like_its_values():
    tensor = torch.quantize_per_tensor(random_tensor(3, LONG), 0.1, 0, torch.qint8)
    view, expected = view_tensor("w", tensor), view_tensor("w", tensor.dequantize())
    assert (view.histogram, view.heat) == (expected.histogram, expected.heat)
