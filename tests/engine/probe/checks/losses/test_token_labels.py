"""A sequence model's labels against its tokens, and what its attention lets it see."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from engine.probe.graph.attention import Attention, Size, sees_next
from engine.records.losses import TokenLabels
from tests.support.loss_checks import line_with, train

ROWS, LENGTH, WORDS, WIDTH = 4, 6, 11, 8
STEPS = 12
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


def fused(**options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options)


def by_hand(hidden):
    return lambda q, k, v: (q @ k.mT / 2).masked_fill(hidden, -1e9).softmax(-1) @ v


def masked_afterwards(q, k, v):
    weights = (q @ k.mT).softmax(-1) * ~FUTURE
    return weights / weights.sum(-1, keepdim=True) @ v


def by_einsum(q, k, v):
    return torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v)


CAUSAL = fused(is_causal=True)


class Model(nn.Module):
    def __init__(self, attend=CAUSAL, prepare=None, **embedding):
        super().__init__()
        self.words, self.out = nn.Embedding(WORDS, WIDTH, **embedding), nn.Linear(WIDTH, WORDS)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.attend, self.prepare = attend, prepare or (lambda x: x)

    def forward(self, input_ids, attention_mask=None):
        x = self.prepare(self.words(input_ids))
        heads = (p(x).unflatten(2, (2, -1)).transpose(1, 2) for p in self.projections)
        return self.out(x + self.attend(*heads).transpose(1, 2).flatten(2))


def text():
    return torch.randint(1, WORDS, (ROWS, LENGTH + 2))


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def predict(model, offset=1, loss=cross_entropy, **options):
    def loss_at(_):
        tokens = text()
        return loss(model(tokens[:, :LENGTH]), tokens[:, offset : offset + LENGTH])

    return train(model, loss_at, STEPS, **options)


LEAKS = {
    "no mask": fused(),
    "a mask of 0 and 1": fused(attn_mask=(~FUTURE).float()),
    "an inverted mask": fused(attn_mask=FUTURE | torch.eye(LENGTH).bool()),
    "only padding is masked": fused(attn_mask=torch.ones(ROWS, 1, 1, LENGTH).bool()),
    "dropout": fused(dropout_p=0.2),
    "off by one": by_hand(FUTURE.triu(2)),
    "transposed": by_hand(FUTURE.T),
    "einsum": by_einsum,
}
CLOSED = {
    "is_causal": CAUSAL,
    "dropout": fused(is_causal=True, dropout_p=0.2),
    "a finite mask": fused(attn_mask=-50.0 * FUTURE),
    "by hand": by_hand(FUTURE),
    "masked after the softmax": masked_afterwards,
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_found(name):
    (finding,) = predict(Model(LEAKS[name]), lagged=name == "off by one").findings
    assert (finding.rule, finding.step) == ("future-leak", 0)


@pytest.mark.parametrize("name", CLOSED)
def test_causal_attention_is_quiet_but_shows_labels_that_are_not_shifted(name):
    run = predict(Model(CLOSED[name]))
    assert (run.findings, run.unchecked) == ([], [])
    (finding,) = predict(Model(CLOSED[name]), offset=0).findings
    assert "not shifted" in finding.message


def test_a_leak_is_at_the_attention_also_with_a_frozen_embedding_under_autocast():
    model = Model(by_einsum)
    model.words.requires_grad_(False)
    model.prepare, model.forward = nn.LayerNorm(WIDTH), torch.autocast("cpu")(model.forward)
    (finding,) = predict(model).findings
    assert (finding.rule, finding.line) == ("future-leak", line_with("softmax", by_einsum))


def with_trained_positions(model):
    model.positions = nn.Embedding(LENGTH, WIDTH)
    return lambda x: x + model.positions(torch.arange(LENGTH)[None])


def with_inputs_that_require_grad(model):
    return lambda x: x.requires_grad_() * x.square().mean(-1, keepdim=True).rsqrt()


@pytest.mark.parametrize("prepare", [with_trained_positions, with_inputs_that_require_grad])
@pytest.mark.parametrize(("offset", "rules"), [(1, []), (2, ["wrong-labels"])])
def test_labels_are_judged_behind_a_frozen_embedding(prepare, offset, rules):
    model = Model()
    model.words.requires_grad_(False)
    model.prepare = prepare(model)
    assert predict(model, offset).rules == rules


def test_a_checkpoint_is_not_run_again_and_is_listed():
    calls = []

    def attend(*heads):
        calls.append(None)
        return by_einsum(*heads)

    run = predict(Model(lambda *heads: checkpoint(attend, *heads, use_reentrant=False)))
    assert (run.findings, len(calls), len(run.unchecked)) == ([], 2 * STEPS, 1)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_a_traced_model_is_read_from_its_inputs():
    model = torch.jit.trace(Model(fused()), text()[:, :LENGTH])
    with torch.jit.optimized_execution(False):
        assert predict(model).rules == ["future-leak"]


class ScaledDotProductEfficientAttentionBackward0(SimpleNamespace):
    """Saves what the op of that name does on CUDA."""

    __hash__ = object.__hash__
    _saved_is_causal, _raw_saved_attn_bias = False, SimpleNamespace(data=None)


def test_an_accelerators_bias_is_read_by_its_saved_name():
    def sees(**saved):
        node = ScaledDotProductEfficientAttentionBackward0(**saved)
        return sees_next(Attention(node, None, None), Size(ROWS, LENGTH))

    bias = (-torch.inf * FUTURE.triu(2)).nan_to_num(0).expand(ROWS, 2, -1, -1)
    opened = sees(_raw_saved_attn_bias=SimpleNamespace(data=bias, unpack_hook=None))
    assert opened.shape == (ROWS, LENGTH - 1) and opened.all()
    assert (sees(), sees(_saved_is_causal=True)) == (True, False)


def gathered(logits, labels):
    return (logits.logsumexp(-1) - logits.gather(-1, labels[..., None])[..., 0]).mean()


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: cross_entropy(z[:, :-1], y[:, :-1]),
        lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
        gathered,
    ],
)
def test_labels_shifted_twice_are_found(loss):
    (finding,) = predict(Model(), offset=2, loss=loss, lagged=True).findings
    assert "shifted twice" in finding.message


class Recurrent(nn.Module):
    def __init__(self, is_autoencoder):
        super().__init__()
        self.words, self.out = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.rnn, self.is_autoencoder = nn.GRU(WIDTH, WIDTH), is_autoencoder

    def forward(self, ids):
        states, last = self.rnn(F.dropout(self.words(ids), 0.1))
        return self.out(self.rnn(last.expand_as(states))[0] if self.is_autoencoder else states)


@pytest.mark.parametrize("is_autoencoder", [False, True])
def test_a_recurrent_model_with_time_first_must_not_copy(is_autoencoder):
    model = Recurrent(is_autoencoder)
    run = train(model, lambda _: cross_entropy(model(ids := text().T), ids), STEPS)
    assert run.rules == ["wrong-labels"] * (not is_autoencoder)


@pytest.mark.parametrize(
    "model",
    [
        lambda: Model(fused()),
        lambda: Model(prepare=lambda x: torch.cat([torch.zeros(ROWS, 1, WIDTH), x[:, :-1]], 1)),
        lambda: Model(prepare=lambda x: F.pad(x, (0, 0, 1, -1))),
        lambda: Model(prepare=lambda x: x.mean(1, keepdim=True) + torch.eye(LENGTH, WIDTH)),
    ],
    ids=["two-way", "a start vector in front", "shifted by padding", "from a latent"],
)
def test_labels_may_equal_the_input_if_the_model_cannot_copy_it_causally(model):
    assert predict(model(), offset=0).findings == []


def test_a_head_for_a_later_token_is_quiet_beside_the_next_tokens():
    model = Model()

    def loss_at(_):
        tokens = text()
        logits = model(tokens[:, :LENGTH])
        later = cross_entropy(-logits, tokens[:, 2:])
        return later + F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:-1])

    assert train(model, loss_at, STEPS).findings == []


@pytest.mark.parametrize(("is_masked", "expected"), [(True, []), (False, ["future-leak"])])
def test_only_the_decoder_of_a_copying_model_is_judged(is_masked, expected):
    words, out = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
    core = nn.Transformer(WIDTH, 2, 1, 1, WIDTH, dropout=0.0, batch_first=True)

    def loss_at(_):
        tokens = text()
        given, wanted = tokens[:, :LENGTH], tokens[:, 1:-1]
        hidden = core(words(wanted), words(given), tgt_mask=FUTURE if is_masked else None)
        return cross_entropy(out(hidden), wanted)

    run = train(nn.ModuleList([words, core, out]), loss_at, STEPS)
    assert run.rules == expected
    assert all("decoder" in finding.subjects[0] for finding in run.findings)


def padded():
    """Three words, then 0 as the end token and as padding."""
    ids = text()[:, :LENGTH] * (torch.arange(LENGTH) < 3)
    return ids, (torch.arange(LENGTH) < 4).expand_as(ids)


def on_padded(model, loss, gives_mask=True, **options):
    def loss_at(_):
        ids, mask = padded()
        return loss(model(ids, mask if gives_mask else None)[:, :-1], ids[:, 1:], mask[:, 1:])

    return train(model, loss_at, STEPS, **options)


def masked(logits, labels, mask):
    return cross_entropy(logits, labels.masked_fill(~mask, -100))


@pytest.mark.parametrize("gives_mask", [True, False])
def test_padding_is_found_by_the_mask_or_by_the_embedding(gives_mask):
    model = Model(padding_idx=None if gives_mask else 0)
    run = on_padded(model, lambda z, y, _: cross_entropy(z, y), gives_mask)
    (finding,) = run.findings
    assert "labels are padding" in finding.message
    record = run.of(TokenLabels)[0]
    assert (record.labels, record.padding) == (5 * ROWS, (1 if gives_mask else 2) * ROWS)


@pytest.mark.parametrize(
    "loss",
    [
        masked,
        lambda z, y, m: cross_entropy(z, y, reduction="none")[m.flatten()].mean(),
        lambda z, y, _: cross_entropy(z, y, weight=torch.arange(WORDS).float()),
    ],
)
def test_padding_with_no_weight_is_quiet(loss):
    assert on_padded(Model(padding_idx=0), loss).findings == []


def test_an_end_token_that_is_masked_with_the_padding_is_found():
    model = Model()
    model.config = SimpleNamespace(eos_token_id=[0, 99])
    (finding,) = on_padded(model, lambda z, y, _: cross_entropy(z, y, ignore_index=0)).findings
    assert "(id 0) is never a label" in finding.message
    assert on_padded(model, masked).findings == []


def test_an_evaluation_that_does_not_shift_is_found():
    model = Model()

    def evaluate(step):
        for _ in range(10 * (step == STEPS - 1)):
            ids = text()[:, :LENGTH]
            F.cross_entropy(model(ids).transpose(1, 2), ids)

    (finding,) = predict(model, after=evaluate).findings
    assert finding.message.startswith("In evaluation") and "not shifted" in finding.message
    assert finding.line == line_with("cross_entropy", evaluate)
