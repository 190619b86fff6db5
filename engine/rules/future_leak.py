from ..records.losses import TokenLabels
from .base import Context, Rule
from .token_tally import FITS, MIN_BATCHES, Tallies, Tally

# A leak opens every position, and a prefix model none that is scored.
VISIBLE_SHARE = 0.5
MIN_EXAMINED = 50


class FutureLeak(Rule):
    name = "future-leak"
    summary = "a model that predicts the next token can see it"
    reads = (TokenLabels,)
    explanation = f"""\
Over {MIN_BATCHES} batches or more, {FITS:.0%} of the labels were the input's next token, and a
self-attention let {VISIBLE_SHARE:.0%} or more of the scored positions attend to that token. The
loss then falls by copying, and the model cannot generate. The mask is missing, off by one,
transposed, or of the wrong type: a float mask is added to the scores, so 0 and 1 hide nothing.

It reads fused attention and attention written by hand. It stays quiet for masked models, for the
encoder and the cross-attention of an encoder-decoder, and for a prefix that is not scored. It does
not see a leak through a convolution, a two-way RNN, or a norm over time. Compiled code, reentrant
checkpoints and a mask under a checkpoint are listed as unchecked.

Pass `is_causal=True`, or a mask that hides all that lies above the diagonal.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tallies = Tallies()
        self._reported: Tally | None = None

    def observe(self, record: TokenLabels) -> None:
        tally = self._tallies.add(record, self.context.test)
        is_open = tally.examined >= MIN_EXAMINED and tally.visible_share >= VISIBLE_SHARE
        if not (tally.fits(1) and is_open):
            if tally is self._reported:
                self._reported = None
                self.withdraw(self.name)
        elif record.visible:
            self._reported = self._reported or tally
            module = record.attention_module
            self.report(
                self.name,
                tally.first.step,
                f"The model is trained to predict the next token, and the attention "
                f"{f'in {module} ' if module else ''}lets it see that token.",
                place=record.attention_place or record.place,
                subjects=[module] if module else [],
                evidence=[
                    f"{tally.share(1):.0%} of the labels are the input's next token",
                    f"{tally.visible:,} of {tally.examined:,} scored positions attend to the "
                    "position after them",
                ],
                remedy="Pass is_causal=True, or a mask that hides all above the diagonal, as "
                "nn.Transformer.generate_square_subsequent_mask makes.",
            )
