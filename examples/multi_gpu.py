"""Train on every GPU of this machine: python examples/multi_gpu.py [RATINGS]"""

import sys

from dask.system import CPU_COUNT
from dask_cuda import LocalCUDACluster
from dask_cuda.utils import get_n_gpus
from distributed import Client

from bsvd_dask import BlockSVD, datasets, read_ratings

if __name__ == "__main__":  # the workers import this file too
    source = sys.argv[1] if len(sys.argv) > 1 else datasets.make_ratings(*datasets.SHAPES["S10M"])
    gpus = LocalCUDACluster(
        threads_per_worker=max(CPU_COUNT // get_n_gpus(), 1),  # for reading and blocking
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with gpus, Client(gpus):
        train, test = read_ratings(source).split(test_size=0.2)
        print(BlockSVD(device="cuda").fit(train).evaluate(test))
