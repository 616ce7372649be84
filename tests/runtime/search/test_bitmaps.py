from hypothesis import given, settings
from hypothesis import strategies as st

from foldline.runtime.search.bitmaps import Neighbourhoods, Totals, newest_first, spread

ENTRIES = st.sets(st.integers(0, 70))
quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def bits(entries):
    return sum(1 << entry for entry in entries)


@quick
@given(st.lists(st.tuples(ENTRIES, st.integers(1, 20)), max_size=6), ENTRIES, st.integers(0, 12))
def test_the_highest_totals_are_those_that_sorting_gives(weighted, among, count):
    def total(entry):
        return sum(weight for entries, weight in weighted if entry in entries), entry

    highest = Totals((bits(entries), weight) for entries, weight in weighted).highest(bits(among), count)
    assert sorted(highest) == sorted(sorted(among, key=total, reverse=True)[:count])


@quick
@given(ENTRIES, st.integers(0, 9))
def test_neighbours_are_those_within_reach(entries, reach):
    near = {entry + away for entry in entries for away in range(-reach, reach + 1) if entry + away >= 0}
    assert list(newest_first(spread(bits(entries), reach))) == sorted(near, reverse=True)
    neighbourhoods = Neighbourhoods(bits(entries), reach)
    for centre in range(90):
        expected = bits(entry - centre + reach for entry in entries if abs(entry - centre) <= reach)
        assert neighbourhoods.around(centre) == expected
