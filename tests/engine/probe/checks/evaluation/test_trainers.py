"""Trainer fetches its batches ahead, and Lightning never calls the root."""

import pytest
import torch
import torch.nn.functional as F

from engine.probe.checks.evaluation.check import EvaluationCheck
from engine.records.evaluations import EvaluationPass
from tests.support.evaluations import classifier, loader
from tests.support.models import sgd
from tests.support.watching import watching

pytestmark = pytest.mark.filterwarnings("ignore")


def test_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (36, 8))]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=6,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=3,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    with watching(checks=[EvaluationCheck]) as run:
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config),
            arguments,
            train_dataset=rows[:16],
            eval_dataset={"a": rows[16:28], "b": rows[28:]},
        )
        trainer.train()
    history, found = trainer.state.log_history, run.of(EvaluationPass)
    logged = [log[key] for log in history for key in ("eval_a_loss", "eval_b_loss") if key in log]
    assert [(each.step, each.batches) for each in found] == [(2, 3), (2, 2), (5, 3), (5, 2)]
    assert [each.loss for each in found] == pytest.approx(logged, rel=1e-5)
    assert run.findings == []


def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.drop, _, self.head = classifier(torch.nn.Dropout())

        def training_step(self, batch, index):
            return F.cross_entropy(self.head(self.drop(self.body(batch[0]))), batch[1])

        def validation_step(self, batch, index):
            self.log("loss", self.training_step(batch, index))

        def configure_optimizers(self):
            return sgd(self)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with watching(checks=[EvaluationCheck]) as run:
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
        trainer.fit(Classifier(), loader(), loader(3))
    found = run.of(EvaluationPass)
    assert [(each.step, each.batches) for each in found] == [(0, 2), (3, 3), (7, 3)]
    assert found[-1].loss == pytest.approx(trainer.callback_metrics["loss"].item())
    assert run.findings == []
