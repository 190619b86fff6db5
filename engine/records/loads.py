"""Evidence of what loading a checkpoint did."""

from .base import Place, Record


class SkippedKeys(Record, tag="skipped_keys"):
    """A lenient load left keys unused and weights unfilled, and no other load made up for it."""

    step: int
    model: str  # its class
    keys: int  # of the checkpoint
    used: int
    unfilled: list[str] = []  # the first few of the model's keys; only those that pair, if any do
    skipped: list[str] = []  # the first few of the checkpoint's, lined up with those if they pair
    paired: int = 0  # skipped keys that fit an unfilled one, but for some parts of the name
    extra_parts: list[str] = []  # those parts, where the checkpoint has them
    lacking_parts: list[str] = []  # and where the model has them
    nested: list[str] = []  # skipped keys that hold a dict of tensors
    model_was_filled: bool = False  # in part at least, by this load or by one beside it
    place: Place | None = None


class FreshOptimizer(Record, tag="fresh_optimizer"):
    """An optimizer began with no state, on weights from a checkpoint that holds such a state."""

    step: int
    track: int
    state_keys: list[str] = []
    saved_lr: float | None = None  # None if all of the checkpoint's states are other optimizers'
    default_lr: float | None = None  # as given to its constructor
    other_was_restored: bool = False  # from the same checkpoint
    scheduler_position: float = 0.0  # how far its scheduler had been stepped by then
    place: Place | None = None  # of the load of the weights


class FirstLoss(Record, tag="first_loss"):
    """How a model did on its first class labels after its optimizer's state was loaded."""

    step: int
    saved_steps: int | None  # None if that optimizer does not count them
    rows: int
    classes: int
    loss: float  # the plain cross entropy of those rows
    accuracy: float
    predicts_tokens: bool = False  # the classes are the ids of one of its embeddings
    # The share of pairs of rows with one prediction, among those with one label and with two.
    agreement_within: float | None = None
    agreement_across: float | None = None
    known_share: float = 0.0  # of the predictions, those that are some row's label
    place: Place | None = None  # of the load
