import gc

import torch

from tests.support.watching import watching


def long_chain(weight):
    value = weight
    for _ in range(1500):
        value = value + 1
    return value.sum()


def test_walked_nodes_never_count_as_long_lived():
    weight = torch.nn.Parameter(torch.ones(2))
    kind = type((weight + 1).grad_fn)
    gc.collect()
    before = sum(type(item) is kind for item in gc.get_objects(2))
    with watching():
        for step in range(16):
            loss = long_chain(weight)
            loss.backward()
            young = [[] for _ in range(1000)]  # enough for a collection while the graph lives
            if step:
                assert sum(type(item) is kind for item in gc.get_objects(2)) - before < 100
            del loss, young


def test_a_collector_that_the_script_has_switched_off_stays_off():
    weight, collections = torch.nn.Parameter(torch.ones(2)), []
    with watching():
        for _ in range(9):
            gc.collect(0)  # so that the middle generation's turn is near
        gc.disable()
        gc.callbacks.append(lambda *event: collections.append(event))
        try:
            for _ in range(3):
                long_chain(weight).backward()
            assert not gc.isenabled()
        finally:
            gc.callbacks.pop()
            gc.enable()
    assert collections == []
