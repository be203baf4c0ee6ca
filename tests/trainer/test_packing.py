from hypothesis import given
from hypothesis import strategies as st

from trainer.packing import plan_micro_batches


@given(
    st.lists(st.lists(st.integers(1, 3000), min_size=1, max_size=8), max_size=10),
    st.integers(1, 5),
    st.integers(1, 5000),
    st.booleans(),
)
def test_every_sequence_goes_once_within_the_budget_and_ranks_stay_in_step(groups, ranks, budget, padded):
    plans, lengths = plan_micro_batches(groups, ranks, budget, padded), [each for group in groups for each in group]
    assert sorted(index for plan in plans for batch in plan for index in batch) == list(range(len(lengths)))
    assert len(plans) == ranks
    assert len({len(plan) for plan in plans}) == 1
    for batch in ([lengths[index] for index in batch] for plan in plans for batch in plan if len(batch) > 1):
        assert (len(batch) * max(batch) if padded else sum(batch)) <= budget
    loads = [sum(lengths[index] for batch in plan for index in batch) for plan in plans]
    assert max(loads) - min(loads) <= max(lengths, default=0)


def test_groups_stay_whole_where_that_costs_no_balance():
    plans = plan_micro_batches([[9, 1], [5, 5], [4, 6], [2, 8]], ranks=2, budget_tokens=10, padded=False)
    assert sorted(batch for plan in plans for batch in plan) == [[0, 1], [2, 3], [4, 5], [6, 7]]
