"""A web service that picks up each night's model without a restart.

    BSVD_MODEL=model.bsvd flask --app examples/web_service.py run
    curl "http://127.0.0.1:5000/recommend?user=7&n=5"
    curl "http://127.0.0.1:5000/recommend?item=42&item=17"    # a visitor, for a model of events

In production, run it under a WSGI server. Its worker processes share one copy of the model.
"""

import os
import threading
from pathlib import Path

from flask import Flask, abort, request

from bsvd_dask import Recommender


class LatestModel:
    """The model in a file that another process replaces from time to time."""

    def __init__(self, path):
        self.path, self.loading = Path(path), threading.Lock()
        self.version, self.model = self.file_version(), Recommender.load(path, mmap=True)

    def file_version(self):
        status = self.path.stat()
        return status.st_ino, status.st_mtime_ns

    def get(self):
        if self.loading.acquire(blocking=False):  # meanwhile, other threads use the old model
            try:
                if (version := self.file_version()) != self.version:
                    self.version = version
                    self.model = Recommender.load(self.path, mmap=True)
            except (OSError, ValueError):
                app.logger.exception("The new model cannot be loaded, so the old one stays.")
            finally:
                self.loading.release()
        return self.model


app = Flask(__name__)
latest = LatestModel(os.environ["BSVD_MODEL"])


@app.get("/recommend")
def recommend():
    model, n = latest.get(), min(request.args.get("n", 10, int), 100)
    try:
        if "user" in request.args:
            rows = model.recommend(request.args["user"], n, reasons=True)
        else:
            rows = model.recommend_for(request.args.getlist("item") or None, n, reasons=True)
    except ValueError as error:
        abort(400, str(error))
    return rows[["item", "score", "because"]].to_dict("records")
