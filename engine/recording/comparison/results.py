"""Tells by its name whether a logged value is a result, which two equal runs must share.

A script may log a time under any name. So only the names that are known to be results count, and
the others are merely shown.
"""

import re
from functools import lru_cache


def _words(text: str) -> set[str]:
    return set(text.split())


_TIMING = _words("""
    time times timing timestamp runtime duration elapsed eta wall latency dt ms sec secs second
    seconds minutes hours took speed throughput fps ips sps tps wps mfu flops flos tflops perf mem
    memory ram vram rss mb gb mib gib bytes allocated reserved gpu cpu util utilization power
""")
_EVALUATION = _words("eval evaluation val valid validation test dev")
_RESULTS = _words("""
    loss acc accuracy ppl perplexity error err f auc auroc precision recall map ap iou miou dice
    bleu rouge wer cer mse rmse mae nll kl psnr ssim fid score metric reward return top
""")
# The step's own loss is compared already, and a script may log it rounded, or of one microbatch.
_TRAINING_LOSS = _words("loss train training step batch epoch running avg mean total")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_RATE = re.compile(r"(/|per_)s$")


def _words_in(name: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(name)}


@lru_cache(maxsize=4_096)
def is_timing(name: str) -> bool:
    """Or else a figure of memory or of the machine."""
    return bool(_words_in(name) & _TIMING or _RATE.search(name) or name.endswith("_s"))


@lru_cache(maxsize=4_096)
def is_result(name: str, is_split_alike: bool) -> bool:
    """Unless both runs cut a step into as many microbatches, only an evaluation's values count."""
    words = _words_in(name)
    if words & _EVALUATION:
        return True
    return is_split_alike and bool(words & _RESULTS) and not words <= _TRAINING_LOSS
