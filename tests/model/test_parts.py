"""A part from outside the package takes part in everything that a model does."""

import copy
import zipfile

import numpy as np
import pandas as pd
import pytest
from helpers import clicks
from toy_part import OwnKind

from bsvd_dask import BlockSVD, load
from bsvd_dask.datasets import make_ratings
from bsvd_dask.errors import InputError
from bsvd_dask.model.part import PARTS, register

WEIGHT = OwnKind.weight
SOURCES = {"ratings": make_ratings(120, 60, 2400), "events": clicks(200, 60, 8)}
PAIR = ["user", "item"]


@pytest.fixture(params=SOURCES)
def source(request):
    return SOURCES[request.param]


@pytest.fixture
def plain(source):
    """A model that was fitted while the part was not registered."""
    return BlockSVD(16).fit(source)


@pytest.fixture
def model(plain, source):
    register(OwnKind)
    yield BlockSVD(16).fit(source)
    PARTS.pop(OwnKind.name, None)


def all_scores(model, **options):
    lists = model.recommend(n=1000, exclude_seen=False, **options)
    return lists.pivot(index="user", columns="item", values="score")


def toy_scores(source):
    """What the part's docstring says that it adds, for each user and item."""
    has = pd.crosstab(source.user, source.item).clip(upper=1)
    counts = has.sum().to_numpy()
    same_kind = (counts[:, None] - counts) % 10 == 0
    return WEIGHT * (has.to_numpy() @ same_kind + has + 1 / counts)


def assert_adds_its_terms(model, plain, source, **options):
    added = all_scores(model, **options) - all_scores(plain)
    np.testing.assert_allclose(added, toy_scores(source), atol=1e-4)


def test_a_fit_gets_the_part_and_lists_have_its_terms(model, plain, source):
    assert_adds_its_terms(model, plain, source)
    best = model.recommend(n=3, exclude_seen=False)
    np.testing.assert_allclose(best.score, -np.sort(-all_scores(model))[:, :3].ravel())


def test_unknown_users_and_visitors_get_its_terms(model, plain, source):
    added = all_scores(model, users="stranger") - all_scores(plain, users="stranger")
    np.testing.assert_allclose(added.iloc[0], WEIGHT / source.groupby("item").size(), atol=1e-5)
    own = source[source.user == source.user.iloc[0]]
    visitor = dict(zip(own.item, own.get("rating", [1] * len(own)), strict=True))
    one, other = (m.recommend_for(visitor, 1000, exclude_seen=False) for m in (model, plain))
    added = one.sort_values("item").score.to_numpy() - other.sort_values("item").score.to_numpy()
    np.testing.assert_allclose(added, toy_scores(source).loc[own.user.iloc[0]], atol=1e-4)


@pytest.mark.parametrize("mmap", [False, True])
def test_it_is_saved_and_loaded(model, plain, tmp_path, mmap):
    model.save(tmp_path / "with")
    plain.save(tmp_path / "without")
    users = model.user_ids_[:5]
    pd.testing.assert_frame_equal(
        load(tmp_path / "with", mmap=mmap).recommend(users), model.recommend(users), atol=1e-5
    )
    one, other = (set(zipfile.ZipFile(tmp_path / name).namelist()) for name in ("with", "without"))
    assert one == other | {"part_own-kind.kinds.npy", "part_own-kind.rarity.npy"}


def test_a_file_says_which_part_is_not_registered(model, tmp_path):
    model.save(tmp_path / "m")
    del PARTS[OwnKind.name]
    with pytest.raises(InputError, match="the part 'own-kind', which is not registered"):
        load(tmp_path / "m")


def test_it_follows_update_and_forget(model, plain, source):
    new = pd.concat([source[:3].assign(item=-1), source[:1].assign(user=-1)]).drop_duplicates(PAIR)
    user = source.user.iloc[-1]
    for each in (model, plain):
        assert not each.update(new).last_update_.refitted
    source = pd.concat([source, new])
    assert_adds_its_terms(model, plain, source)
    model.forget(users=user, items=-1)
    del PARTS[OwnKind.name]  # or the new fit would give `plain` the part too
    plain.forget(users=user, items=-1)
    assert_adds_its_terms(model, plain, source[(source.user != user) & (source.item != -1)])


def test_its_rows_follow_a_fold_in(model, plain, source):
    before = all_scores(model, users="stranger") - all_scores(plain, users="stranger")
    for each in (model, plain):
        each.fold_in(source[:1].assign(item=-1))
    after = all_scores(model, users="stranger") - all_scores(plain, users="stranger")
    np.testing.assert_allclose(after, np.c_[0, before], atol=1e-5)


def test_a_fit_from_scratch_gets_it_again(model, source):
    model.update(source.assign(user=source.user + 10_000))
    assert model.last_update_.refitted
    both = pd.concat([source, source.assign(user=source.user + 10_000)])
    np.testing.assert_allclose(all_scores(model), all_scores(BlockSVD(16).fit(both)), atol=1e-3)


def test_rerank_has_its_terms(model, source):
    ranked, scores = model.rerank(source[PAIR][::7]), all_scores(model).stack()
    np.testing.assert_allclose(ranked.score, scores[pd.MultiIndex.from_frame(ranked[PAIR])], 1e-5)


def test_an_explanation_has_its_contributions(model, plain, source):
    user, item = source.user.iloc[0], source.item.iloc[0]
    one, other = (
        m.explain(user, item, None).set_index("item").contribution for m in (model, plain)
    )
    counts = source.groupby("item").size()
    for own in source.item[source.user == user]:
        expected = WEIGHT * (int((counts[own] - counts[item]) % 10 == 0) + (own == item))
        assert one[own] - other[own] == pytest.approx(expected, abs=1e-5)
    assert one.sum() == pytest.approx(all_scores(model).loc[user, item], abs=1e-5)


def test_the_export_has_all_but_its_sparse_term(model, plain, source, tmp_path):
    products = []
    for each in (model, plain):
        with pytest.warns(UserWarning, match="reveals who rated what"):
            each.export(tmp_path / "e.npz", lists=True)
        with np.load(tmp_path / "e.npz") as export:
            products.append(export["user_vectors"] @ export["item_vectors"].T)
    dense = toy_scores(source) - WEIGHT * pd.crosstab(source.user, source.item)
    np.testing.assert_allclose(products[0] - products[1], dense, atol=1e-4)


def test_a_cluster_fits_it_and_lists_by_it(model, plain, source, two_workers, tmp_path):
    source.to_parquet(path := tmp_path / "r.parquet")
    remote = copy.copy(model).set_params(client=two_workers, keep_ratings=False).fit(path)
    assert not remote.keeps_ratings_
    added = all_scores(remote, history=path) - all_scores(plain)
    np.testing.assert_allclose(added, toy_scores(source), atol=1e-3)
