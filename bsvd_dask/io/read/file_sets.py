"""Opening a set of files as one source, checking that they agree, and cutting them into parts."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fsspec.implementations.local import LocalFileSystem

from bsvd_dask.errors import InputError, NoRatingsError
from bsvd_dask.io.chunk import Chunk, OpenFile, Reader, Source
from bsvd_dask.io.location import PathLike, display_name
from bsvd_dask.io.options import Options
from bsvd_dask.io.read import text
from bsvd_dask.io.read.files import File, list_files
from bsvd_dask.io.read.formats import open_file
from bsvd_dask.io.roles import Roles, Schema, are_recommendations, list_names, name_key

LAZY_BYTES = 2**29  # files of this size in all are not read until they are needed


def _open_as_remembered(
    file: File, options: Options, first: Schema | None
) -> tuple[OpenFile | None, Options]:
    """Open a file in the format that the model remembers if its columns then fit, else afresh."""
    before, as_before = options.remembered, options.with_remembered_format()
    if before is not None and as_before != options:
        with suppress(InputError):
            opened = open_file(file, as_before, first)
            if opened is not None and opened.roles.as_remembered:
                skips_a_rating = opened.roles.skipped_data_row and not before.skipped_data_row
                if not skips_a_rating:
                    return opened, as_before
    return open_file(file, options, first), options


def _role_names(roles: Roles, options: Options) -> list[str] | None:
    """What a file calls the user, the item and the rating. Recommendations have none of them."""
    names = [name_key(roles.labels.get(role)) for role in options.required_roles]
    return None if are_recommendations(roles.schema.names) else names


def _open_later(file: File, options: Options, first: Roles) -> OpenFile | None:
    """Open a file that is not the source's first, and check that it holds the same kind of rows."""
    opened, _ = _open_as_remembered(file, options, first.schema)
    if opened is None:
        return None
    names, first_names = opened.roles.schema.names, first.schema.names
    if names and first_names and _role_names(first, options) != _role_names(opened.roles, options):
        raise InputError(
            f"{file.name} has the columns {list_names(names)}, but {first.schema.source} has "
            f"{list_names(first_names)}. Keep other tables apart from the ratings, or give the "
            "columns the same names."
        )
    return opened


def _read_files(files: Sequence[File], options: Options, first: Roles) -> list[Chunk]:
    later = (_open_later(file.in_memory(), options, first) for file in files)
    return [chunk for opened in later if opened is not None for chunk in opened.read()]


def _later_parts(files: Sequence[File], options: Options, first: Roles) -> Iterator[Reader]:
    """Large files are cut up. Small ones share a part, and are not opened until it is read."""
    batch: list[File] = []
    batch_size = 0
    for file in files:
        if batch and batch_size + file.size > text.PART_BYTES // 2:
            yield partial(_read_files, batch, options, first)
            batch, batch_size = [], 0
        if file.size <= 2 * text.PART_BYTES:
            batch.append(file)
            batch_size += file.size
        elif opened := _open_later(file, options, first):
            yield from opened.parts()
    if batch:
        yield partial(_read_files, batch, options, first)


def open_listed(files: Sequence[File], name: str, options: Options) -> Source:
    """Open files as one source. The first that is not blank decides what the columns are."""
    for n, file in enumerate(files):
        opened, used = _open_as_remembered(file, options, None)
        if opened is not None:
            parts = [*opened.parts(), *_later_parts(files[n + 1 :], options, opened.roles)]
            source = Source.of(name, parts, opened.kind, opened.roles, used)
            return replace(source, reachable=file.is_unchanged if file.content is None else None)
    raise NoRatingsError(f"{name} is empty: it has no ratings. Check the path.")


def open_files(paths: Sequence[PathLike], options: Options) -> Source:
    """Open paths, folders, globs or URLs as one source."""
    files = list_files(paths, options.storage_options)
    name = display_name(paths[0]) + (" and the other paths" if len(paths) > 1 else "")
    source = open_listed(files, name, options)
    large = sum(file.size for file in files) >= LAZY_BYTES
    system = files[0].system
    one_local_file = len(paths) == 1 and isinstance(system, LocalFileSystem) and system.isfile(name)
    given = tuple(os.fspath(path) for path in paths)
    return replace(source, lazy=large or not one_local_file, small=not large, paths=given)
