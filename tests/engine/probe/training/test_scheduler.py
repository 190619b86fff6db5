"""Dear work gets its turns by counted work alone."""

import pytest

from engine.probe.training.scheduler import MAX_INCOME, MAX_PAYING_ELEMENTS, Income, Pace


def earned(tensors, elements):
    income = Income()
    income.add_step(tensors, elements)
    return income.latest


def turns(steps, cost, **terms):
    """The steps on which a turn is granted, when each earns 1."""
    pace, granted = Pace(Income(), **terms), []
    for step in range(steps):
        pace.income.total += 1
        if pace.due(cost):
            granted.append(step)
    return granted


def test_a_larger_step_earns_more_up_to_a_limit():
    assert 0 < earned(0, 0) < earned(10, 0) < earned(10, 10**6) < MAX_INCOME
    assert earned(10, MAX_PAYING_ELEMENTS) == earned(10, 10**12)
    assert earned(10**6, 0) == MAX_INCOME


def test_income_adds_up():
    income = Income()
    income.add_step(10, 100)
    income.add_step(2, 0)
    assert (income.latest, income.total) == (earned(2, 0), earned(10, 100) + earned(2, 0))


@pytest.mark.parametrize(
    ("cost", "terms", "expected"),
    [
        (4, {}, [3, 7, 11]),
        (1, {}, list(range(12))),
        (3, {"share": 0.5}, [5, 11]),
        (4, {"allowance": 2}, [1, 5, 9]),
        (5, {"free_turns": 2}, [0, 1, 4, 9]),
        (100, {}, []),
        (100, {"at_least_every": 5}, [4, 9]),
        (100, {"free_turns": 1, "at_least_every": 5}, [0, 5, 10]),
        (3, {"at_least_every": 5}, [2, 5, 8, 11]),
    ],
    ids=str,
)
def test_when_turns_come(cost, terms, expected):
    assert turns(12, cost, **terms) == expected


def test_credit_is_not_saved_up_past_a_turn():
    pace = Pace(Income())
    pace.income.total += 100
    assert [pace.due(4), pace.due(4)] == [True, False]


def test_a_new_account_has_nothing_of_earlier_steps():
    assert Pace(Income(total=100.0), share=0.5, allowance=3).credit == 3


def test_a_debt_is_paid_off_before_the_next_turn():
    pace = Pace(Income())
    pace.spend(10)
    pace.income.total += 13
    assert not pace.due(4)
    pace.income.total += 1
    assert pace.due(4)


def test_no_account_draws_on_another():
    income = Income()
    greedy, modest = Pace(income), Pace(income)
    income.total += 4
    greedy.spend(1000)
    assert (greedy.due(4), modest.due(4)) == (False, True)
