"""A small fine-tune with validation, which stops halfway and resumes from its checkpoint.

A backbone is pretrained on twelve kinds of sensor reading, and then learns six of them under a new
head. The fine-tune is launched twice, and the second launch must restore all that the first left:
the weights, the optimizer, the scheduler and the ids of the classes.

    --fault wrapped-keys       saves the backbone inside a wrapper, so a lenient load skips it
    --fault lost-optimizer     resumes without the optimizer's state
    --fault lost-scheduler     resumes without the scheduler's state, so the warm-up starts again
    --fault changed-ids        numbers the classes in the order in which each launch lists them
    --fault late-clip          clips the gradients after the step has used them
    --fault double-softmax     gives probabilities to a loss that wants logits
    --fault train-mode         validates with dropout on
    --fault raw-validation     forgets to normalize the validation set
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FAULTS = ["wrapped-keys", "lost-optimizer", "lost-scheduler", "changed-ids"]
FAULTS += ["late-clip", "double-softmax", "train-mode", "raw-validation"]
CLASSES = ["walk", "run", "sit", "stand", "cycle", "climb"]
KINDS = [*CLASSES, "swim", "row", "lie", "jump", "drive", "ski"]  # that the backbone has seen
FEATURES, WIDTH, BATCH = 16, 48, 32
MEAN, SPREAD = 120.0, 40.0  # of the raw readings


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="A fine-tune with validation and a resume.")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batches", type=int, default=16, help="in an epoch")
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--fault", choices=FAULTS)
    options = parser.parse_args()
    if options.epochs < 2 or options.batches < 2:
        parser.error("--epochs and --batches must be at least 2")
    return options


def readings(classes: list[str], batches: int, normalize: bool = True) -> DataLoader:
    """Noisy readings around a pattern for each kind. A label is the kind's index in `classes`."""
    patterns = torch.randn(len(KINDS), FEATURES, generator=torch.Generator().manual_seed(0))
    patterns = patterns[[KINDS.index(name) for name in classes]]
    labels = torch.randint(len(classes), (batches * BATCH,))
    inputs = MEAN + SPREAD * (patterns[labels] + 0.8 * torch.randn(len(labels), FEATURES))
    if normalize:
        inputs = (inputs - MEAN) / SPREAD
    return DataLoader(TensorDataset(inputs, labels), batch_size=BATCH, shuffle=True)


class Classifier(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.backbone: nn.Module = nn.Sequential(
            nn.Linear(FEATURES, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU()
        )
        self.dropout, self.head = nn.Dropout(0.2), nn.Linear(WIDTH, classes)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(self.dropout(self.backbone(inputs)))


def pretrain(path: Path, device: torch.device, fault: str | None) -> None:
    model = Classifier(len(KINDS)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for inputs, labels in readings(KINDS, batches=40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()
    if fault == "wrapped-keys":
        model.backbone = nn.DataParallel(model.backbone)
    weights = {key: value for key, value in model.state_dict().items() if "head" not in key}
    torch.save(weights, path)


@torch.no_grad()
def validate(model: nn.Module, loader: DataLoader, device: torch.device, fault: str | None) -> str:
    if fault != "train-mode":
        model.eval()
    loss = right = 0.0
    for inputs, labels in loader:
        logits, labels = model(inputs.to(device)), labels.to(device)
        loss += nn.functional.cross_entropy(logits, labels).item()
        right += (logits.argmax(1) == labels).float().mean().item()
    model.train()
    return f"validation loss {loss / len(loader):.3f}, accuracy {right / len(loader):.0%}"


def launch(folder: Path, until: int, device: torch.device, options: argparse.Namespace) -> None:
    """Fine-tunes up to the epoch `until`, from the last checkpoint if there is one."""
    fault, last = options.fault, folder / "last.pt"
    listing = random.Random(until).sample(CLASSES, len(CLASSES))  # as `os.listdir` might
    classes = listing if fault == "changed-ids" else sorted(listing)
    training = readings(classes, options.batches)
    validation = readings(classes, batches=4, normalize=fault != "raw-validation")

    model = Classifier(len(classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    total_steps = options.epochs * len(training)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.lr, total_steps)
    start = 0
    if last.exists():
        checkpoint = torch.load(last)
        model.load_state_dict(checkpoint["model"])
        if fault != "lost-optimizer":
            optimizer.load_state_dict(checkpoint["optimizer"])
        if fault != "lost-scheduler":
            scheduler.load_state_dict(checkpoint["scheduler"])
        start = checkpoint["epoch"]
        print(f"resuming after epoch {start}")
    else:  # the head is new, so this load has to be lenient
        model.load_state_dict(torch.load(folder / "pretrained.pt"), strict=False)

    for epoch in range(start, until):
        for inputs, labels in training:
            scores = model(inputs.to(device))
            if fault == "double-softmax":
                scores = scores.softmax(1)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, labels.to(device)).backward()
            if fault != "late-clip":
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if fault == "late-clip":
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scheduler.step()
        print(f"epoch {epoch + 1}: {validate(model, validation, device, fault)}")
        checkpoint = {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "scheduler": scheduler.state_dict(),
            "epoch": epoch + 1,
        }
        torch.save(checkpoint, last)


def main() -> None:
    options = parse_arguments()
    torch.set_num_threads(1)  # a model this small only loses time to more
    # The usual way to choose. `tui run --device` redirects a request for CUDA.
    has_cuda, has_mps = torch.cuda.is_available(), torch.backends.mps.is_available()
    device = torch.device("cuda" if has_cuda else "mps" if has_mps else "cpu")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pretrain(folder / "pretrained.pt", device, options.fault)
        launch(folder, options.epochs // 2, device, options)  # as if the job then ran out of time
        launch(folder, options.epochs, device, options)


if __name__ == "__main__":
    main()
