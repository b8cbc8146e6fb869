"""One model everywhere."""

import dask.array
import dask.dataframe
import polars
import pyarrow
import pytest
import scipy.sparse
import sparse
from helpers import assert_same_bits, small_ratings
from hypothesis import given
from hypothesis import strategies as st

from bsvd_dask import BlockSVD, read_ratings, to_blocks
from bsvd_dask.datasets import make_ratings
from bsvd_dask.factors.part import Factors


@pytest.fixture(scope="module")
def large():
    """Large enough for several partitions and for several threads inside a block."""
    ratings = make_ratings(5000, 1500, 620_000)
    return ratings[20_000:], ratings[:20_000]


def fit(data, **options):
    model = BlockSVD(20, n_epochs=12, learning_rate=0.07, tol=0.004, **options)
    return model.fit(data[0], validation=data[1])


@pytest.fixture(scope="module")
def serial(large):
    model = fit(large, n_blocks=1, n_jobs=1)
    assert 2 < len(model.history_) < 12
    return model


@pytest.mark.parametrize(
    ("n_blocks", "n_jobs"), [(1, 2), (1, 64), (2, 1), (2, 64), (8, 2), (32, 2), ("auto", 3)]
)
def test_stripes_and_threads(large, serial, n_blocks, n_jobs):
    assert_same_bits(fit(large, n_blocks=n_blocks, n_jobs=n_jobs), serial)


def test_the_calibration_on_the_probe(large, two_workers):
    serial, *others = (
        BlockSVD(20, n_epochs=3, ranking=False, **options).fit(large[0])
        for options in (
            {"n_blocks": 1, "n_jobs": 1},
            {"n_blocks": 1, "n_jobs": 64},
            {"n_blocks": 4, "n_jobs": 2},
            {"n_blocks": 4, "client": two_workers},
        )
    )
    assert serial._model[Factors].penalties[0].per_rating != 0.027
    for other in others:
        assert_same_bits(other, serial)


def test_row_order(large, serial):
    assert_same_bits(fit([part.sample(frac=1, random_state=1) for part in large]), serial)
    assert_same_bits(fit([part.sort_values("user") for part in large]), serial)


@pytest.mark.parametrize("n_blocks", ["auto", 1, 4])
def test_two_worker_processes(large, serial, two_workers, n_blocks):
    assert_same_bits(fit(large, client=two_workers, n_blocks=n_blocks), serial)


@given(small_ratings(), st.sampled_from([2, 8]), st.integers(0, 2**64 - 1))
def test_any_small_matrix(ratings, n_blocks, seed):
    ratings["rating"] **= 4  # lopsided, so that the shift is fitted too
    one, other = (BlockSVD(3, n_epochs=3, n_blocks=n, random_state=seed) for n in (1, n_blocks))
    assert_same_bits(one.fit(ratings), other.fit(ratings[::-1]))


def test_the_seed_matters(train, fitted):
    assert (BlockSVD(random_state=1).fit(train).user_factors_ != fitted.user_factors_).all()


def as_file(name, write):
    def save(frame, folder):
        write(frame, folder / name)
        return folder / name

    return save


def as_scipy(frame, _=None):
    return scipy.sparse.coo_array((frame.rating, (frame.user, frame.item)))


def as_dask(frame, _=None):
    return dask.dataframe.from_pandas(frame, npartitions=5)


SOURCES = {
    "csv": as_file("r.csv", lambda frame, path: frame.to_csv(path, index=False)),
    "gz": as_file(
        "r.tsv.gz", lambda frame, path: frame.to_csv(path, index=False, header=False, sep="\t")
    ),
    "parquet": as_file("r.parquet", lambda frame, path: frame.to_parquet(path)),
    "jsonl": as_file(
        "r.jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True)
    ),
    "parquet folder": as_file("parts", lambda frame, path: as_dask(frame).to_parquet(path)),
    "csv folder": as_file("parts", lambda frame, path: as_dask(frame).to_csv(path, index=False)),
    "polars": lambda frame, _: polars.from_pandas(frame),
    "polars text": lambda frame, _: polars.from_pandas(frame).cast({"user": polars.String}),
    "arrow": lambda frame, _: pyarrow.table(frame),
    "array": lambda frame, _: frame.to_numpy(),
    "tuples": lambda frame, _: list(frame.itertuples(index=False)),
    "text ids": lambda frame, _: frame.astype({"user": str, "item": str}),
    "categories": lambda frame, _: frame.astype({"user": "category", "item": "float64"}),
    "scipy": lambda frame, _: as_scipy(frame).tocsr(),
    "sparse": lambda frame, _: sparse.COO(as_scipy(frame)),
    "dask frame": as_dask,
    "dask array": lambda frame, _: dask.array.from_array(sparse.COO(as_scipy(frame)), chunks=250),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source(source, train, fitted, tmp_path):
    assert_same_bits(BlockSVD().fit(SOURCES[source](train, tmp_path)), fitted)


@pytest.mark.parametrize(
    "source", ["csv", "parquet folder", "csv folder", "dask frame", "dask array"]
)
def test_every_source_on_a_cluster(source, train, tmp_path, two_workers):
    data, expected = SOURCES[source](train, tmp_path), BlockSVD(n_epochs=2).fit(train)
    with two_workers.as_current():
        assert_same_bits(BlockSVD(n_epochs=2).fit(data), expected)
        assert_same_bits(BlockSVD(n_epochs=2).fit(to_blocks(data, 2)), expected)


def test_a_split_is_the_same_after_a_round_trip_through_pandas(ratings):
    part = read_ratings(ratings).split(0.9)[0]
    assert_same_bits(BlockSVD().fit(part), BlockSVD().fit(part.to_pandas()))
