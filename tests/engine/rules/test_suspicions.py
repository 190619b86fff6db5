"""A trend is a suspicion while the run goes on, and a finding only if it holds at the end."""

from itertools import permutations

import pytest

from engine.records.base import Record
from engine.records.loop import Step
from engine.records.loop import TestStarted as NewTest
from engine.records.run import Finding, Hello, RunEnded, Unchecked
from engine.records.trends import Suspicion
from engine.rules.base import Rule
from engine.rules.judge import Judge
from engine.rules.ledger import Ignore
from engine.rules.superseding import Explained

END = RunEnded(status="completed", exit_code=0)


class Order(Record):
    rule: str
    verb: str = "suspect"
    step: int = 0
    message: str = "it holds"
    params: tuple[int, ...] = (0,)
    only_at: int | None = None


class Obedient(Rule):
    reads = (Order,)

    def observe(self, order):
        if order.rule != self.name:
            return
        if order.verb == "withdraw":
            self.withdraw("key")
            return
        explains = Explained(frozenset(order.params), order.only_at)
        say = getattr(self, order.verb)
        say("key", order.step, order.message, params=order.params, explains=explains)


CAUSES = {"flat": ("dead", "fault"), "dead": ("fault", "rising"), "rising": ("dead",), "fault": ()}
RULES = [type(n, (Obedient,), {"name": n, "superseded_by": by}) for n, by in CAUSES.items()]


def reach(step):
    return Step(step=step, track=0, track_step=step, loss=1.0, grad_norm=1.0, delta_norm=0.1)


def news_of(records, ignores=()):
    judge = Judge(ignores, RULES)
    return [new for record in records for new in judge.feed(record)]


def found(records, ignores=()):
    return [new for new in news_of([*records, END], ignores) if isinstance(new, Finding)]


def suspected(records, ignores=()):
    news = [new.finding for new in news_of(records, ignores) if isinstance(new, Suspicion)]
    return [f for f in {finding.id: finding for finding in news}.values() if not f.withdrawn]


def test_it_becomes_a_finding_only_at_the_end_and_in_its_latest_words():
    records = [Order(rule="flat", step=7), Order(rule="flat", step=7, message="it still holds")]
    assert [type(new) for new in news_of(records)] == [Suspicion]
    (finding,) = found(records)
    assert (finding.step, finding.message, finding.count) == (7, "it still holds", 1)
    assert suspected([*records, END]) == []


def test_one_that_ends_leaves_nothing():
    records = [Order(rule="flat"), Order(rule="flat", verb="withdraw")]
    assert suspected(records) == []
    assert {type(new) for new in news_of([*records, END])} == {Suspicion}


def test_new_figures_reach_the_views_now_and_then():
    records = [r for n in range(200) for r in (reach(n), Order(rule="flat", message=str(n)))]
    assert [new.finding.message for new in news_of(records)] == ["0", "50", "100", "150"]


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_a_symptom_gives_way_to_its_cause_in_any_order(order):
    orders = [Order(rule="flat"), Order(rule="dead"), Order(rule="fault", verb="report")]
    records = [r for n, index in enumerate(order) for r in (reach(100 * n), orders[index])]
    assert suspected(records) == []
    assert [finding.rule for finding in found(records)] == ["fault"]
    assert not any(isinstance(new, Unchecked) for new in news_of(records))


@pytest.mark.parametrize("verb", ["suspect", "report"])
def test_a_symptom_shows_again_once_its_cause_is_withdrawn(verb):
    records = [Order(rule="flat"), Order(rule="dead", verb=verb)]
    assert "flat" not in [finding.rule for finding in suspected(records)]
    records.append(Order(rule="dead", verb="withdraw"))
    assert [finding.rule for finding in suspected(records)] == ["flat"]


def test_a_cause_in_other_parameters_hides_nothing():
    assert len(found([Order(rule="flat"), Order(rule="dead", params=(1,))])) == 2


def test_a_passing_cause_hides_a_trend_that_led_up_to_it_but_not_one_that_outlasts_it():
    records = [Order(rule="flat"), reach(9), Order(rule="fault", verb="report", step=9, only_at=9)]
    assert [finding.rule for finding in found(records)] == ["fault"]
    assert len(found([*records, reach(99), Order(rule="flat")])) == 2


@pytest.mark.parametrize(("step", "rule"), [(1, "dead"), (9, "rising")])
def test_of_two_that_could_explain_each_other_the_earlier_stands(step, rule):
    records = [Order(rule="dead", step=step), Order(rule="rising", step=5)]
    assert [finding.rule for finding in found(records)] == [rule]


def test_an_ignored_one_is_not_shown_and_hides_nothing():
    records, ignores = [Order(rule="dead"), Order(rule="flat")], [Ignore("dead")]
    assert [finding.rule for finding in suspected(records, ignores)] == ["flat"]
    assert [finding.rule for finding in found(records, ignores)] == ["flat"]


def test_ranks_merge_and_each_withdraws_its_own():
    records = [Hello(pid=1, world_size=3), *(Order(rule="flat", rank=n) for n in range(3))]
    records.append(Order(rule="flat", verb="withdraw", rank=0))
    assert [finding.ranks for finding in suspected(records)] == [[1, 2]]
    assert found(records)[-1].ranks == [1, 2]


def test_a_later_pytest_test_neither_ends_nor_explains_it():
    later = [Order(rule="flat", verb="withdraw"), Order(rule="fault", verb="report")]
    records = [NewTest(name="a"), Order(rule="flat"), NewTest(name="b"), *later]
    assert [(f.rule, f.test) for f in found(records)] == [("fault", "b"), ("flat", "a")]
