"""Converts `class_vectors` (an array, a mapping or a GloVe file) to one vector per class."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from streamhash.core.labels import ClassName
from streamhash.errors import InputError
from streamhash.readers.arrays import ArrayLike
from streamhash.readers.features import Features, open_source
from streamhash.readers.location import wrap_read_errors

_WORD_SEPARATOR = re.compile(r"[\s_/,;&+()]+")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def open_class_vectors(vectors: Features, classes: Sequence[ClassName]) -> np.ndarray:
    """Return float64 (classes, dimension). A name of several words gets the mean of their vectors."""
    is_path = isinstance(vectors, str | os.PathLike)
    name = os.path.expanduser(vectors) if isinstance(vectors, str | os.PathLike) else "class_vectors"
    if isinstance(vectors, Mapping):
        matrix = _look_up_classes(((str(key), value) for key, value in vectors.items()), classes, name)
    elif is_path and not name.lower().endswith(".npy"):
        if all(str(value).lstrip("-").isdigit() for value in classes):
            raise InputError(
                f"{name} contains word vectors, but the classes are numbers. Label the rows with names, or "
                "pass class_vectors as an array with one row per class, in sorted order."
            )
        matrix = _look_up_classes(_read_glove(name, _list_lookup_keys(classes)), classes, name)
    else:
        source = open_source(vectors, name)
        if source.row_count != len(classes):
            raise InputError(
                f"{name} has {source.row_count:,} rows, but the labels have {len(classes):,} classes. "
                "Pass one row per class, in sorted order, or a mapping from class to vector."
            )
        matrix = source.read(0, source.row_count).astype(np.float64)
    for row in np.flatnonzero(~matrix.any(axis=1))[:1]:
        raise InputError(f"{name}: the vector of class {classes[row]!r} is all zeros. Replace it.")
    return matrix


def _normalize_word(word: str) -> str:
    return " ".join(unicodedata.normalize("NFC", word).casefold().replace("_", " ").split())


def _split_words(phrase: str) -> list[str]:
    """Return the words of a phrase, or the components of one hyphenated word."""
    words = list(filter(None, _WORD_SEPARATOR.split(phrase)))
    return words if words != [phrase] else re.split(r"(?<=\w)-(?=\w)", phrase)


def _list_lookup_keys(phrases: Iterable[ClassName]) -> set[str]:
    """Return every normalized entry that could contribute to the vector of one of `phrases`."""
    keys = set()
    for phrase in map(str, phrases):
        keys |= {_normalize_word(phrase)} | _list_lookup_keys(w for w in _split_words(phrase) if w != phrase)
    return keys


def _look_up_classes(
    entries: Iterable[tuple[str, ArrayLike]], classes: Sequence[ClassName], name: str
) -> np.ndarray:
    keys = _list_lookup_keys(classes)
    exact: dict[str, np.ndarray] = {}
    normalized: dict[str, np.ndarray] = {}
    dimension = None
    for word, value in entries:
        if _normalize_word(word) in keys:
            source = open_source(value, f"The vector of {word!r} in {name}")
            dimension = dimension or source.dimension
            if (source.row_count, source.dimension) != (1, dimension):
                raise InputError(
                    f"{source.name} is not one row of {dimension} numbers. Use one dimension for all."
                )
            vector = source.read(0, 1)[0].astype(np.float64)
            exact.setdefault(word, vector)
            normalized.setdefault(_normalize_word(word), vector)

    def compute_vector(phrase: str, class_name: ClassName) -> np.ndarray:
        if (key := _normalize_word(phrase)) in normalized:
            return exact.get(phrase, normalized[key])
        if _split_words(phrase) in ([], [phrase]):
            raise InputError(
                f"{name} has no vector for {phrase!r}, which the class {class_name!r} requires. "
                "Add one, or rename the class."
            )
        return np.mean([compute_vector(word, class_name) for word in _split_words(phrase)], axis=0)

    return np.array([compute_vector(str(class_name), class_name) for class_name in classes])


def _read_glove(path: str, keys: set[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the entries for `keys` from a file with a word and its vector on each line, parsing no others."""
    dimension = None
    with wrap_read_errors(path), open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        for line_number, line in enumerate(file, 1):
            if not line.strip() or (dimension and _normalize_word(line.split(maxsplit=1)[0]) not in keys):
                continue
            fields = line.split()
            if not dimension and len(fields) == 2 and all(map(str.isdigit, fields)):
                continue  # word2vec and fastText begin with the word count and the dimension
            dimension = dimension or len(fields) - 1
            word, values = (
                " ".join(fields[:-dimension]),
                fields[-dimension:],
            )  # a few GloVe words contain spaces
            has_extra_number = len(fields) > dimension + 1 and _NUMBER.fullmatch(fields[-dimension - 1])
            if not word or has_extra_number or not all(map(_NUMBER.fullmatch, values)):
                raise InputError(
                    f"{path}, line {line_number}: expected a word and {dimension or 'its'} numbers separated "
                    f"by spaces, got {line.strip()[:40]!r}. Pass a UTF-8 text file in GloVe's format."
                )
            yield word, np.array(values, np.float64)
