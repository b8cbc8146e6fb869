"""Train, score, recommend, save and predict: python examples/quickstart.py [RATINGS]"""

import sys
import tempfile

from bsvd_dask import BlockSVD, datasets, load, read_ratings

source = sys.argv[1] if len(sys.argv) > 1 else datasets.make_ratings()
train, test = read_ratings(source).split(test_size=0.2)
model = BlockSVD().fit(train)
print(model.evaluate(test))
print(model.recommend(model.user_ids_[0], n=5))

with tempfile.TemporaryDirectory() as folder:
    model.save(f"{folder}/model.bsvd")
    print(load(f"{folder}/model.bsvd").predict(test.to_pandas().head()))
