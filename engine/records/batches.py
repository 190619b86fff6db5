"""The rows of a paused step's batch, and what shows whether data is the same as other data."""

from enum import IntEnum

from .base import Part, Place, Record
from .inspection import Answer

CHECKSUM_BYTES = 2  # too few to tell a tensor by, and yet all but 1 in 65,536 changes show
CHECKSUM_STEPS = 32  # at most, in one record


class Piece(Part):
    """A run of tokens."""

    text: str
    is_supervised: bool = False


class Picture(Part):
    """Its values are stretched from 1 to 255, and 0 stands for a NaN or Inf."""

    width: int
    pixels: bytes  # red, green and blue, row by row


class Field(Part):
    """One row's part of one tensor. It has `pieces`, a `picture` or `numbers`."""

    name: str
    shape: list[int]
    pieces: list[Piece] = []
    supervised: int | None = None  # how many tokens are, where that is known
    picture: Picture | None = None
    numbers: list[float] = []  # the first few
    are_whole: bool = False
    low: float | None = None  # of the finite values
    high: float | None = None
    bad: int = 0  # how many are NaN or Inf


class BatchRow(Part):
    microbatch: int
    row: int
    sample: int | None = None  # its dataset index
    loss: float | None = None
    share: float | None = None  # of its microbatch's loss
    fields: list[Field] = []


class BatchContents(Answer, tag="batch_contents"):
    step: int = 0
    size: int = 0  # of all the rows that are held
    rows: list[BatchRow] = []  # the worst of them, worst first
    decoder: str = ""  # the script's name for what has decoded the tokens
    error: str = ""


class LoaderInfo(Part):
    place: Place | None = None  # where it is gone through
    dataset: str  # the names of the classes
    sampler: str
    is_iterable: bool = False
    is_distributed: bool = False  # its sampler is a DistributedSampler
    workers: int = 0


class RepeatedOrder(Record, tag="repeated_order"):
    """A pass over a loader that shuffles began as earlier ones did, and trains the same weights."""

    step: int  # at which the pass began, as in the next two
    loader: LoaderInfo
    samples: int  # different ones, among those that were compared
    passes: int  # with this order


class RepeatedByWorkers(Record, tag="repeated_by_workers"):
    """Among the first batches of a pass that trains, some came from several workers."""

    step: int
    loader: LoaderInfo
    batches: int
    repeats: int  # those equal to an earlier one from another worker


class BatchDigests(Record, tag="batch_digests"):
    """Checksums of the first batches of a pass that trains, to be compared between ranks."""

    step: int
    loader: LoaderInfo
    digests: list[int]
    replica_ranks: list[int] | None = None  # of all that it trains; None if nothing declares any


class Role(IntEnum):
    """What a tensor of a batch was given to. Recordings store the numbers."""

    INPUT = 0  # the model that is called first
    SMALL_INPUT = 1  # the same, and too small to be checksummed alone
    LABELS = 2
    LATER = 3  # a later call, so it may be an earlier one's output
    UNREAD = 4  # stands for all that could not be read


class Checksummed(Part):
    role: int
    name: str
    dtype: str
    # "whole", "summed" or "sampled", or "loaded" for the rest of a loader's batch. Only a whole
    # tensor has the same checksum however it is cut into microbatches.
    form: str
    sums: bytes  # `CHECKSUM_BYTES` for each step


class BatchChecksums(Record, tag="batch_checksums"):
    """Of steps that follow one another. A tensor's checksum covers those before it too."""

    step: int  # the first
    tensors: list[Checksummed]  # in the order of their roles
