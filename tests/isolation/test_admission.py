"""Admission against fake cards. `tests/night/` replays whole nights through it."""

import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.scheduling.admission import Admission
from pytest_e2e_accuracy.isolation.scheduling.card import PATIENCE
from pytest_e2e_accuracy.isolation.scheduling.idle import IdleClock
from pytest_e2e_accuracy.isolation.scheduling.order import Demand, Order
from pytest_e2e_accuracy.isolation.scheduling.peaks import Peaks
from pytest_e2e_accuracy.isolation.scheduling.ticket import Ticket, Wait
from pytest_e2e_accuracy.supervision import CONTEXT, GIB, Holding


def admitted(admission, count, cards, card_gib=1, host_gib=1):
    tickets = [Ticket({index: size * GIB for index, size in cards.items()}) for _ in range(count)]
    for ticket in tickets:
        admission.enter(ticket)
    admission.advance()
    for ticket in filter(lambda ticket: ticket.seated, tickets):
        admission.admit(ticket, host_gib * GIB, card_gib * GIB)
    return admission.advance()


def ask(admission, ticket, gib, kept=0, least=None, reading=()):
    holding = Holding(*(int(amount * GIB) for amount in (kept, *reading)))
    admission.reserve(ticket, gib * GIB, (least or gib) * GIB, holding)
    return admission.advance()


def release(admission, ticket, *reading):
    admission.release(ticket, Holding(0, *(int(amount * GIB) for amount in reading)))
    return admission.advance()


def test_cases_spread_over_the_cards():
    tickets = admitted(Admission(16, 100 * GIB), 4, {0: 80, 3: 80})
    assert [ticket.card for ticket in tickets] == [0, 3, 0, 3]


@pytest.mark.parametrize("need", [1, 8, 14])
def test_contexts_leave_room_for_the_largest_turn(need):
    admission = Admission(64, 500 * GIB)
    count = len(admitted(admission, 64, {0: 16}, card_gib=need))
    assert 0 < count * CONTEXT <= (16 - max(need, 4)) * GIB
    assert admission.waits() == {Wait.CARD: 64 - count}


def test_the_host_and_the_seats_have_limits_too():
    admission = Admission(8, 10 * GIB, cases_per_card=3)
    assert len(admitted(admission, 5, {0: 80}, host_gib=4)) == 2
    assert admission.waits() == {Wait.SEAT: 2, Wait.HOST: 1}


def test_a_large_turn_is_overtaken_for_a_while_and_no_longer():
    admission = Admission(16, 100 * GIB)
    holder, large, other = admitted(admission, 3, {0: 80})
    assert ask(admission, holder, 30) == [holder]
    assert ask(admission, large, 60) == []
    for _ in range(PATIENCE // 2):  # Turns that overlap, so that the card is never empty.
        assert ask(admission, other, 30) == [other]
        assert release(admission, holder) == []
        holder, other = other, holder
    assert ask(admission, other, 30) == []
    assert release(admission, holder) == [large]


def test_a_margin_is_given_up_before_neighbours_are_sent_away():
    admission = Admission(16, 100 * GIB)
    first, *_ = admitted(admission, 16, {0: 80})
    assert ask(admission, first, 100, least=50) == [first]
    assert 60 * GIB < first.grant.size < 80 * GIB - 16 * CONTEXT
    assert not first.grant.is_last


def test_a_case_that_needs_the_whole_card_closes_it_once_those_before_it_are_done():
    admission = Admission(16, 100 * GIB)
    large, long = admitted(admission, 2, {0: 80})
    assert ask(admission, large, 100) == []
    (newcomer,) = admitted(admission, 1, {0: 80})
    assert ask(admission, newcomer, 5) == [newcomer]
    admission.leave(long)
    assert admitted(admission, 1, {0: 80}) == []
    admission.leave(newcomer)
    assert admission.advance() == [large]
    assert (large.grant.is_last, large.shared_card) == (True, False)


def test_two_that_need_the_whole_card_do_not_keep_it_open_for_each_other():
    admission = Admission(16, 100 * GIB)
    first, second, other = admitted(admission, 3, {0: 80})
    assert ask(admission, first, 100) == ask(admission, second, 100) == []
    (newcomer,) = admitted(admission, 1, {0: 80})
    admission.leave(other)
    assert admitted(admission, 1, {0: 80}) == []
    admission.leave(newcomer)
    assert admission.advance() == [first]


def test_a_case_that_waits_with_its_results_on_the_card_closes_it_at_once():
    admission = Admission(16, 100 * GIB)
    large, _ = admitted(admission, 2, {0: 80})
    assert ask(admission, large, 60) == [large]
    assert ask(admission, large, 30, kept=50) == []
    assert admitted(admission, 1, {0: 80}) == []


def busy_card(served=20):
    admission = Admission(16, 100 * GIB)
    for ticket in admitted(admission, served, {0: 80}):
        admission.leave(ticket)
    return admission, admitted(admission, 16, {0: 80})


def test_a_large_case_compiles_beside_a_busy_cards_others_and_closes_it_for_its_large_turn():
    admission, others = busy_card()
    (large,) = admitted(admission, 1, {0: 80}, card_gib=70)
    assert ask(admission, large, 25) == [large]
    others += admitted(admission, 1, {0: 80})
    assert len(others) == 17
    assert ask(admission, large, 60) == [large]
    assert admitted(admission, 1, {0: 80}) == []


def test_large_cases_come_early_only_as_far_as_they_fit_together():
    admission, others = busy_card()
    large = admitted(admission, 5, {0: 80}, card_gib=75)
    assert len(large) == 2
    assert [ask(admission, ticket, 75) for ticket in large] == [[], []]
    for ticket in others:
        admission.leave(ticket)
    assert admission.advance() == large[:1]


def test_a_large_case_does_not_come_early_at_the_start_of_a_run():
    admission, _ = busy_card(served=0)
    assert admitted(admission, 1, {0: 80}, card_gib=70) == []


def test_of_two_that_block_each_other_in_the_middle_one_starts_again():
    admission = Admission(16, 100 * GIB)
    more, less = admitted(admission, 2, {0: 80})
    ask(admission, more, 40), ask(admission, less, 30)
    assert ask(admission, more, 20, kept=35) == []
    assert ask(admission, less, 20, kept=25) == [less]
    assert less.grant.size == 0
    assert release(admission, less) == [more]


def test_a_case_that_cannot_free_its_memory_is_asked_once_and_then_another():
    admission = Admission(16, 100 * GIB)
    frozen, other = admitted(admission, 2, {0: 80})
    assert ask(admission, other, 40) == [other]
    assert ask(admission, frozen, 50, kept=10) == []
    assert (ask(admission, other, 30, kept=40), frozen.grant.size) == ([frozen], 0)
    admission.release(frozen, Holding(10 * GIB))
    assert (ask(admission, frozen, 50, kept=10), other.grant.size) == ([other], 0)
    assert release(admission, other) == [frozen]
    # The other needs 70 GiB, which those 10 leave no room for. A newcomer would only prolong that.
    assert admitted(admission, 1, {0: 80}) == []


def test_another_program_takes_room_only_while_readings_show_it():
    admission = Admission(16, 100 * GIB)
    first, second = admitted(admission, 2, {0: 80})
    assert ask(admission, first, 20, reading=(29, 80)) == [first]
    assert ask(admission, second, 20, reading=(9, 80)) == []
    assert ask(admission, first, 20, reading=(79, 80)) == [second, first]


def test_a_case_that_another_program_keeps_out_waits_while_newcomers_work():
    admission = Admission(16, 100 * GIB)
    large, other = admitted(admission, 2, {0: 80})
    assert ask(admission, large, 50, reading=(39, 80)) == []
    (newcomer,) = admitted(admission, 1, {0: 80})
    admission.leave(other)
    assert ask(admission, newcomer, 5, reading=(39, 80)) == [newcomer]
    assert release(admission, newcomer, 79, 80) == [large]
    assert not large.grant.is_last


@pytest.mark.parametrize(
    ("expected", "running", "cores"),
    [(None, 1, [1]), (100, 2, [1, 1]), (1, 1, [16]), (3, 3, [5, 5, 5]), (1, 2, [8, 8])],
)
def test_spare_cores_go_to_the_last_cases(expected, running, cores):
    admission = Admission(16, 100 * GIB)
    admission.expected = expected
    assert [ticket.cores for ticket in admitted(admission, running, {})] == cores


def test_a_running_case_gains_the_cores_of_those_that_finish():
    admission = Admission(4, 100 * GIB)
    last, *others = admitted(admission, 4, {})
    shares = [admission.widen(last)]
    for left, other in zip((3, 2, 1), others, strict=True):
        admission.expected = left
        admission.leave(other)
        shares.append(admission.widen(last))
    assert shares == [1, 1, 2, 4]
    assert last.threads == 1


def test_idle_cores_are_booked_to_what_the_cases_wait_for():
    admission = Admission(4, 10 * GIB)
    clock = IdleClock(admission)
    clock.tick(0)
    admitted(admission, 3, {}, host_gib=6)
    clock.tick(100), clock.tick(110)
    load = clock.load()
    assert (load.seconds, load.idle, load.unasked) == (10, {"host memory": 20}, 10)
    assert load.waiting == {"host memory": 2}


def test_the_order_is_by_time_unless_a_case_crowds_out_the_others():
    long, short, crowding = Demand(100, 0, GIB), Demand(10, 0, GIB), Demand(20, 0, 12 * GIB)
    for card, order in ((80, [long, crowding, short]), (16, [crowding, long, short])):
        assert sorted([short, crowding, long], key=Order(8, cards=[card * GIB]).rank) == order


def test_a_case_that_the_host_has_no_room_for_lets_the_next_go_first():
    order, large, small = Order(4, 100 * GIB), Demand(9, 60 * GIB), Demand(1, GIB)
    assert [order.choose([large, small], running) for running in ([], [large])] == [0, 1]


def test_a_case_waits_for_the_kernels_of_its_kin_while_there_is_time():
    order, names = Order(2), ("BertForMaskedLM", "BertForQuestionAnswering", "T5Small")
    first, kin, other = (order.demand(Case("s", name), 10, Peaks({})) for name in names)
    assert order.choose([kin, *[other] * 3], [first]) == 1
    assert order.choose([kin, *[other] * 3], [other]) == 0
    assert order.choose([kin, other], [first]) == 0


def test_a_few_cases_that_need_most_of_a_card_wait_for_the_end():
    order, crowding, usual = Order(20, cards=[80 * GIB]), Demand(100, 0, 70 * GIB), Demand(20)
    assert order.choose([crowding, crowding, *[usual] * 100], []) == 2
    assert order.choose([crowding, crowding, *[usual] * 20], []) == 0
    assert order.choose([crowding], []) == 0


def test_many_cases_that_need_most_of_a_card_go_first():
    order, crowding, usual = Order(20, cards=[80 * GIB]), Demand(100, 0, 70 * GIB), Demand(20)
    assert order.choose([*[crowding] * 12, *[usual] * 100], []) == 0
    assert order.choose([*[crowding] * 6, *[usual] * 100], [crowding] * 6) == 0


def test_a_case_that_needs_most_of_a_card_starts_at_once_if_it_outlasts_the_others():
    order, long = Order(20, cards=[80 * GIB]), Demand(600, 0, 70 * GIB)
    assert order.choose([long, *[Demand(20)] * 100], []) == 0


def test_a_full_host_does_not_bring_the_end_forward():
    order, large = Order(20, 100 * GIB, [80 * GIB]), Demand(20, 60 * GIB)
    assert order.choose([Demand(100, GIB, 70 * GIB), *[large] * 100], [large]) == 1
