"""Fitting a model from scratch. `parameters` are always the estimator's, by name."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bsvd_dask import checks
from bsvd_dask.blocks.grid import check_stripes
from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.resources import Resources
from bsvd_dask.errors import InputError, InputWarning, warn
from bsvd_dask.factors.methods.registry import make_solver
from bsvd_dask.io.location import Location, StorageOptions, locate
from bsvd_dask.item_item.options import list_options
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.model.model import Model
from bsvd_dask.recommender import attributes
from bsvd_dask.recommender.arguments import (
    RatingsLike,
    training_data,
    validation_ratings,
    warn_of_input,
)
from bsvd_dask.recommender.features import GivenFeatures, read_for_fit, with_features
from bsvd_dask.training.device_choice import DeviceChoice
from bsvd_dask.training.events import train_on_events, unused_parameters
from bsvd_dask.training.job import Job
from bsvd_dask.training.progress import Progress
from bsvd_dask.training.registered_parts import fit_registered_parts
from bsvd_dask.training.train import train


class Fitted(NamedTuple):
    """A fitted model, and how the fit went."""

    model: Model
    device: str  # "cpu" or "cuda"
    epochs: tuple[EpochReport, ...] = ()
    checkpoint_dir: Location | None = None


def refuse_keywords(keywords: Mapping[str, object]) -> None:
    """Refuse the keyword arguments that `fit` does not have.

    `sample_weight` is not in its signature, because that is how scikit-learn's meta-estimators
    learn that weights are not supported.
    """
    for name, value in keywords.items():
        if name != "sample_weight":
            raise TypeError(f"fit() got an unexpected keyword argument {name!r}")
        if value is not None:
            raise InputError(
                "fit does not support sample_weight: every rating counts the same. Leave it out "
                "or, with metadata routing, request it only for scoring."
            )


def check_options(parameters: Mapping[str, Any], callback: object) -> None:
    """Check what says how a fit runs. This comes before any input is read."""
    check_stripes(parameters["n_blocks"])
    checks.choice("keep_ratings", parameters["keep_ratings"], ("auto", True, False))
    checks.choice("device", parameters["device"], ("auto", "cpu", "cuda"))
    checks.choice("verbose", parameters["verbose"], ("auto", True, False))
    if callback is not None and not callable(callback):
        raise InputError(
            f"callback must be a function of one argument, not {callback!r}.", "callback"
        )


def fit_events(
    events: Ratings,
    parameters: Mapping[str, Any],
    validation: RatingsLike | None,
    callback: object,
    resources: Resources,
) -> Fitted:
    """Fit a model of `events`, and warn of the options that only a fit of ratings uses."""
    options, device = list_options(parameters, events=True), DeviceChoice(parameters["device"])
    for_epochs = {
        "validation": validation,
        "callback": callback,
        "checkpoint_dir": parameters["checkpoint_dir"],
    }
    given = [name for name, value in for_epochs.items() if value is not None]
    if unused := unused_parameters(parameters) + given:
        message = f"A fit of events has no epochs, so it does not use {', '.join(unused)}."
        warn(InputWarning(message, *unused))
    with resources.open() as runner:
        model = train_on_events(events, options, parameters["keep_ratings"], device, runner)
    return Fitted(model, device.kind)


def fit_ratings(
    ratings: Ratings,
    blocks: Blocks | None,
    parameters: Mapping[str, Any],
    validation: RatingsLike | None,
    callback: Callable[[EpochReport], object] | None,
    storage_options: StorageOptions | None,
    resources: Resources,
) -> Fitted:
    """Fit a model of `ratings`, from their `blocks` if the caller has made them already."""
    checkpoint_dir = None
    if (folder := parameters["checkpoint_dir"]) is not None:
        checkpoint_dir = locate(checks.path("checkpoint_dir", folder), storage_options)
    held_out = validation_ratings(validation, ratings.origin.reading)
    solver, options = make_solver(parameters), list_options(parameters, events=False)
    if isinstance(options.half_life, float):
        raise InputError(
            'half_life is for events. Leave it out, or pass method="implicit" to take the '
            "ratings as counts.",
            "half_life",
            "method",
        )
    device = DeviceChoice(parameters["device"])
    progress = Progress(parameters["verbose"], solver.settings.n_epochs, device)

    def report(epoch: EpochReport) -> bool:
        progress.show(epoch)
        answer = callback(epoch) if callback is not None else None
        return isinstance(answer, bool | np.bool_) and bool(answer)

    job = Job(
        blocks or ratings,
        solver,
        validation=held_out,
        seed=options.seed,
        n_stripes=check_stripes(parameters["n_blocks"]),
        list_options=options,
        device=device,
        checkpoint_dir=checkpoint_dir,
        keep_ratings=parameters["keep_ratings"],
        on_epoch=report,
    )
    with progress, resources.open() as runner:
        model, epochs = train(job, runner)
    return Fitted(model, device.kind, epochs, checkpoint_dir)


def fit_source(
    X: RatingsLike,
    y: object,
    features: GivenFeatures,
    parameters: Mapping[str, Any],
    validation: RatingsLike | None,
    callback: Callable[[EpochReport], object] | None,
    storage_options: StorageOptions | None,
    resources: Resources,
) -> tuple[Fitted, dict[str, object]]:
    """Fit a model to the arguments of `fit`. Also return the attributes that describe `X`."""
    source = training_data(parameters["method"], X, y)
    catalogues = read_for_fit(features, source, resources, storage_options)
    report = warn_of_input(source)
    if source.events:  # It has no rating column, or the method is "implicit".
        fit = fit_events(source, parameters, validation, callback, resources)
    else:
        blocks = X if isinstance(X, Blocks) and y is None else None
        fit = fit_ratings(
            source, blocks, parameters, validation, callback, storage_options, resources
        )
    report = report or warn_of_input(source)  # a lazy source has been read only now
    with resources.open() as runner:
        model = fit_registered_parts(fit.model, source, runner)
    model = with_features(model, catalogues, source, resources)
    model = replace(model, reading=source.origin.reading)
    return fit._replace(model=model), attributes.of_input(X, source, report)
