"""A web service that picks up each night's model, and each change of stock, without a restart.

    BSVD_MODEL=model.bsvd BSVD_STOCK=stock.csv flask --app examples/web_service.py run
    curl "http://127.0.0.1:5000/recommend?user=7&n=5"
    curl "http://127.0.0.1:5000/recommend?user=7&item=42&item=17"  # with today's clicks, in order
    curl "http://127.0.0.1:5000/recommend?item=42&item=17"         # a visitor with those clicks

Clicks need a model of events. The stock file is optional, and has the column `item`. Replace either
file by renaming a complete one over it.

In production, run it under a WSGI server. Its worker processes share one copy of the model.
"""

import os
import threading
from pathlib import Path

import pandas as pd
from flask import Flask, abort, request

from bsvd_dask import Recommender


class Latest:
    """What `read` makes of a file that another process replaces from time to time."""

    def __init__(self, path, read):
        self.path, self.read, self.loading = Path(path), read, threading.Lock()
        self.version, self.content = self.file_version(), read(self.path)

    def file_version(self):
        status = self.path.stat()
        return status.st_ino, status.st_mtime_ns

    def get(self):
        if self.loading.acquire(blocking=False):  # meanwhile, other threads use the old content
            try:
                if (version := self.file_version()) != self.version:
                    self.version = version
                    self.content = self.read(self.path)
            except (OSError, ValueError):
                app.logger.exception("The new %s cannot be read, so the old one stays.", self.path)
            finally:
                self.loading.release()
        return self.content


def read_stock(path):
    return pd.read_csv(path, usecols=["item"], dtype=str, keep_default_na=False)["item"]


app = Flask(__name__)
models = Latest(os.environ["BSVD_MODEL"], lambda path: Recommender.load(path, mmap=True))
stock = Latest(os.environ["BSVD_STOCK"], read_stock) if "BSVD_STOCK" in os.environ else None


@app.get("/recommend")
def recommend():
    model, n = models.get(), min(request.args.get("n", 10, int), 100)
    clicks = request.args.getlist("item") or None
    options = {"items": stock and stock.get(), "reasons": True}
    try:
        if "user" in request.args:
            rows = model.recommend(request.args["user"], n, session=clicks, **options)
        else:
            rows = model.recommend_for(clicks, n, **options)
    except ValueError as error:
        abort(400, str(error))
    return rows.filter(["item", "score", "because", "repeat"]).to_dict("records")
