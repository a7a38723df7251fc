import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpumem.errors import GpumemError
from pytest_gpumem.gate.budgets import parse_tolerance
from pytest_gpumem.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (2 << 30, ["2G", "2GB", "2 GiB", "2g", " 2\u00a0gb ", "2Gi", 2 << 30, float(2 << 30), "2048m"]),
        (3 << 29, ["1.5g"]),
        (1_024_000, ["1_000K"]),
        (1_000_000, ["1e6", "1.0E+6", 1e6, "1000000 bytes"]),
        (0, [0, "0", "0 B"]),
    ],
)
def test_spellings(size, spellings):
    assert {parse_size(spelling) for spelling in spellings} == {size}


@pytest.mark.parametrize(
    "value", ["", "G", "1,5G", "1,000", "2 G B", "-1", "nan", "1e99", "0x10", None, True, [1]]
)
def test_what_is_not_a_size(value):
    with pytest.raises(GpumemError):
        parse_size(value)


@given(st.integers(0, 1 << 22), st.integers(0, 4))
def test_units_are_exact_powers_of_1024(count, power):
    assert parse_size(f"{count}{'BKMGT'[power]}") == count * 1024**power


@given(st.integers(0, 1 << 50))
def test_a_printed_size_reads_back_within_half_a_percent(size):
    assert abs(parse_size(format_size(size)) - size) <= size * 0.005 + 1 - (size < 1024)


@pytest.mark.parametrize(
    ("text", "allowance"),
    [("2%", 2000), ("4M", 4 << 20), ("2%+1K", 3024), ("1K + 0.5 %", 1524), (0, 0), ("1e+3", 1000)],
)
def test_tolerances(text, allowance):
    assert parse_tolerance(text).allowance(100_000) == allowance
