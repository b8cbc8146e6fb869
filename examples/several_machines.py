"""Train on a running cluster: python examples/several_machines.py ADDRESS RATINGS MODEL

docs/clusters.md says how to start one. If this script dies, running it again resumes the fit.
"""

import sys

from distributed import Client

from bsvd_dask import BlockSVD, read_ratings

address, source, out = sys.argv[1:]
with Client(address):  # takes its TLS settings from Dask's configuration
    train, validation = read_ratings(source).split(test_size=0.02)
    model = BlockSVD(checkpoint_dir=f"{out}.checkpoint").fit(train, validation=validation)
model.save(out)
print(model.history_.to_string(index=False))
