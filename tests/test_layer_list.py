"""The benchmarks' lists of layers."""

import pytest
from processes import ROOT


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from layer_list import read_layers

    def run(columns, cells):
        (tmp_path / "layers.csv").write_text(f"n,c,k,input,filter,{columns}\n1,8,8,16x16,3x3,{cells}\n")
        return read_layers(tmp_path / "layers.csv")

    return run


@pytest.mark.parametrize(
    ("columns", "cells", "cause"),
    [
        ("strides", "2", "unknown columns 'strides': valid are .*stride"),
        ("pad,group", ",", "unknown columns 'pad', 'group'"),
        ("stride,Stride", "1,2", "repeats the columns stride"),
        (",stride", "3,2", "line 2: '3' is in a column that has no name"),
    ],
)
def test_no_column_is_ignored(read, columns, cells, cause):
    with pytest.raises(ValueError, match=cause):
        read(columns, cells)


def test_a_spreadsheets_empty_columns_are_harmless(read):
    (layer,) = read("Stride,,", "2,,")
    assert layer.geometry.stride == (2, 2)
