"""What `python -m tools.benchmarks sweep` times: its inputs, each call and command, and their baselines."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

import streamhash as sh
from tools.benchmarks.photos import MeanColor
from tools.benchmarks.startup import BARE

DIMENSION, TEXT_DIMENSION, CLASS_COUNT, DIRECTION_COUNT, QUERY_COUNT, PHOTO_COUNT = (
    200,
    48,
    40,
    20,
    1000,
    1000,
)
_counter = count()


def generate_features(rows, seed):
    class_rng, random = np.random.default_rng(0), np.random.default_rng(seed)
    sizes = class_rng.pareto(2, CLASS_COUNT) + 0.3
    labels, features = (
        random.choice(CLASS_COUNT, rows, p=sizes / sizes.sum()),
        np.empty((rows, DIMENSION), "f4"),
    )
    for label in range(CLASS_COUNT):
        axes = (
            class_rng.normal(size=(DIRECTION_COUNT, DIMENSION))
            / np.arange(2, DIRECTION_COUNT + 2)[:, None] ** 0.7
        )
        coordinates = random.standard_t(6, (np.count_nonzero(labels == label), DIRECTION_COUNT))
        features[labels == label] = 0.5 * class_rng.normal(size=DIMENSION) + coordinates @ axes
    features += 0.1 * random.standard_normal(features.shape, "f4")
    return features, labels


def create_library(root, photo_count):
    rng = np.random.default_rng(0)
    for index in range(photo_count):
        path = root / "album" / str(index // 100) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((320, 240)).save(path)


@dataclass
class Inputs:
    directory: Path
    rows: int

    @classmethod
    def create(cls, directory, rows):
        (features, labels), (queries, query_labels) = (
            generate_features(rows, 1),
            generate_features(QUERY_COUNT, 2),
        )
        text = np.tanh(
            features @ np.random.default_rng(3).standard_normal((DIMENSION, TEXT_DIMENSION), "f4") / 20
        )
        arrays = {"rows": features, "text": text, "labels": labels, "queries": queries, "one": queries[0]}
        for name, array in (arrays | {"few": queries[:100], "few-labels": query_labels[:100]}).items():
            np.save(directory / f"{name}.npy", array)
        np.save(directory / "price.npy", np.random.default_rng(4).random(rows))
        (directory / "ids.txt").write_text("".join(f"{cls.format_id(row)}\n" for row in range(rows)))
        (directory / "some.txt").write_text("".join(f"{cls.format_id(row)}\n" for row in range(0, rows, 100)))
        (directory / "new.txt").write_text("".join(f"new-{row}\n" for row in range(QUERY_COUNT)))
        (directory / "bare.py").write_text(BARE)
        index = sh.build(
            directory / "main.idx",
            features,
            directory / "ids.txt",
            labels,
            columns={"price": np.load(directory / "price.npy")},
        )
        np.save(directory / "codes.npy", index.model.encode(features))
        index.model.save(directory / "itq.model")
        sample = slice(None, None, -(-rows // 5000))
        sh.fit_mesh({"image": features[sample], "text": text[sample]}, labels[sample]).save(
            directory / "mesh.model"
        )
        sh.build(directory / "ksph.idx", features, model=sh.fit_ksph(features[sample]))
        if rows <= PHOTO_COUNT:
            create_library(directory / "photos", rows)
            sh.build_photos(directory / "photos.idx", directory / "photos", encoder=MeanColor())
        return cls(directory, rows)

    @staticmethod
    def format_id(row):
        return f"photos/{row * 7919 % 1000:03}/{row}.jpg"

    def __getitem__(self, name):
        return np.load(self.directory / f"{name}.npy", mmap_mode="r")

    def create_path(self, suffix=""):
        return self.directory / f"new-{os.getpid()}-{next(_counter)}{suffix}"

    def copy_index(self):
        """Return a copy of the index to modify. Its files are immutable, so hard links suffice."""
        return sh.open(
            shutil.copytree(self.directory / "main.idx", self.create_path(), copy_function=os.link)
        )


def describe_baseline(text, prepare):
    baseline = partial(prepare)
    baseline.__doc__ = text
    return baseline


def _build_faiss_index(inputs, key, name="rows"):
    import faiss

    rows = np.asarray(inputs[name])
    peer = faiss.IndexBinaryFlat(8 * rows.shape[1]) if key is None else faiss.index_factory(DIMENSION, key)
    peer.train(rows[:: -(-len(rows) // 60_000)])
    peer.add(rows)
    return peer


def _write_synced(inputs, blocks):
    with inputs.create_path().open("wb") as file:
        file.writelines(blocks)
        file.flush()
        os.fsync(file.fileno())
        os.unlink(file.name)


def create_baselines(inputs):
    """Each returns a call, and a factor with it if the call does only a fraction of the work."""
    files, rows, queries = sorted((inputs.directory / "main.idx").iterdir()), inputs.rows, inputs["queries"]
    key = "Flat" if rows < 10_000 else f"IVF{256 if rows < 500_000 else 1024},PQ50x4fs,RFlat"
    planes = np.ones((DIMENSION, 256), "f4")

    def prepare_flat_search(count, k=10):
        return partial(_build_faiss_index(inputs, "Flat").search, queries[:count], k)

    def prepare_binary_search(count):
        return partial(_build_faiss_index(inputs, None, "codes").search, inputs["codes"][:count], 10)

    def prepare_range_search(count):
        return partial(_build_faiss_index(inputs, None, "codes").range_search, inputs["codes"][:count], 16)

    def project_features(features):
        for start in range(0, len(features), 8192):
            np.packbits(features[start : start + 8192] @ planes > 0, axis=1)

    def fit_faiss_itq():
        import faiss

        faiss.ITQTransform(DIMENSION, 192, True).train(np.asarray(inputs["rows"]))

    def decode_photos():
        return [Image.open(path).load() for path in (inputs.directory / "photos").rglob("*.jpg")]

    process = partial(subprocess.run, [sys.executable, inputs.directory / "bare.py"], check=True)
    named = {
        "itq": ("FAISS ITQ", lambda: fit_faiss_itq),
        "build": (f"FAISS {key}", lambda: partial(_build_faiss_index, inputs, key)),
        "graph": (
            "FAISS exact graph, scaled from 1,000 rows",
            lambda: (prepare_flat_search(1000), rows / 1000),
        ),
        "exact": ("FAISS flat, 1,000 queries", lambda: prepare_flat_search(1000)),
        "exact k": ("FAISS flat, k=1000", lambda: prepare_flat_search(1000, 1000)),
        "exact 100": ("FAISS flat, 100 queries", lambda: prepare_flat_search(100)),
        "exact 1": ("FAISS flat, one query", lambda: prepare_flat_search(1)),
        "scan": ("FAISS binary flat, 1,000 queries", lambda: prepare_binary_search(1000)),
        "scan 1": ("FAISS binary flat, one query", lambda: prepare_binary_search(1)),
        "ranges": ("FAISS range search, 1,000 queries", lambda: prepare_range_search(1000)),
        "ranges 1": ("FAISS range search, one query", lambda: prepare_range_search(1)),
        "pairs": (
            "FAISS range search, scaled to all rows",
            lambda: (prepare_range_search(1000), rows / 1000),
        ),
        "project": ("NumPy product and packbits", lambda: partial(project_features, inputs["rows"])),
        "project 1": ("NumPy product, one row", lambda: partial(project_features, np.array(queries[:1]))),
        "map": ("numpy.load, mapped", lambda: partial(inputs.__getitem__, "rows")),
        "read": ("read the index's files", lambda: lambda: [len(file.read_bytes()) for file in files]),
        "copy": (
            "copy the index, synced",
            lambda: lambda: _write_synced(inputs, map(Path.read_bytes, files)),
        ),
        "codes": ("write the codes, synced", lambda: lambda: _write_synced(inputs, [inputs["codes"].data])),
        "sync": ("write 4 kB, synced", lambda: lambda: _write_synced(inputs, [bytes(4096)])),
        "decode": ("Pillow decodes them", lambda: decode_photos),
        "process": ("bare Numba process", lambda: process() and process),
    }
    return {name: describe_baseline(*pair) for name, pair in named.items()}


def list_calls(inputs):
    """(name, a function that prepares and returns the call, the parts of its baseline)."""
    directory, baselines_by_name, labels = inputs.directory, create_baselines(inputs), inputs["labels"]
    rows, queries, one = directory / "rows.npy", np.array(inputs["queries"]), np.array(inputs["one"])
    views, codes = {"image": rows, "text": directory / "text.npy"}, np.array(inputs["codes"][:1000])
    ids, sample = (
        directory / "ids.txt",
        [Inputs.format_id(row) for row in range(0, inputs.rows, inputs.rows // 100)],
    )

    def bind_call(call, *arguments, **options):
        return lambda: partial(call, *arguments, **options)

    def bind_method(name, method, *arguments, **options):
        def prepare():
            target = (sh.load_model if name.endswith("model") else sh.open)(directory / name)
            call = getattr(target, method) if isinstance(method, str) else partial(method, target)
            if hasattr(target, "verify"):
                target.verify()  # so that no call pays for first touches
            return partial(call, *arguments, **options)

        return prepare

    def bind_write(change):
        def call(index):
            with index.writer() as writer:
                change(writer)

        return lambda: partial(call, inputs.copy_index())

    def add_all_codes(**options):
        with sh.create(inputs.create_path(), **options).writer() as writer:
            writer.add_codes(directory / "codes.npy", ids)

    def compact(writer):
        writer.delete([Inputs.format_id(next(_counter) % inputs.rows)])
        writer.compact()

    def stream_rows(writer):
        writer.extend((row, [f"new-{next(_counter)}"]) for row in queries)

    main, ksph = partial(bind_method, "main.idx"), partial(bind_method, "ksph.idx")
    cases = [
        ("fit_itq", bind_call(sh.fit_itq, rows), "itq"),
        ("fit_ksph", bind_call(sh.fit_ksph, rows), "graph"),
        ("fit_mesh, two views", bind_call(sh.fit_mesh, views, labels), "graph"),
        ("knn_graph", bind_call(sh.knn_graph, rows), "graph"),
        ("build", lambda: lambda: sh.build(inputs.create_path(), rows, ids, labels), "itq+build"),
        ("create and add_codes", bind_call(add_all_codes, bits=256), "codes"),
        ("encode, ITQ", bind_method("itq.model", "encode", rows), "project"),
        ("encode, KSpH", ksph(lambda index: index.model.encode(rows)), "project"),
        ("encode, MESH", bind_method("mesh.model", "encode", {"image": rows}), "project"),
        ("encode one row, ITQ", bind_method("itq.model", "encode", one), "project 1"),
        ("encode one row, KSpH", ksph(lambda index: index.model.encode(one)), "project 1"),
        ("encode one row, MESH", bind_method("mesh.model", "encode", {"image": one}), "project 1"),
        ("model.save", bind_method("itq.model", "save", inputs.create_path()), "sync"),
        ("load_model", bind_call(sh.load_model, directory / "itq.model"), "map"),
        ("open", bind_call(sh.open, directory / "main.idx"), "map"),
        ("refresh", main("refresh"), "map"),
        ("info", main("info"), "map"),
        ("get, 100 ids", main("get", sample), "map"),
        ("search, 1,000 queries", main("search", queries), "exact"),
        ("search, `recall=1`", main("search", queries, recall=1), "exact"),
        ("search, `k=1000`", main("search", queries, 1000), "exact k"),
        ("search, one label", main("search", queries, labels=[3]), "exact"),
        ("search, among 100 ids", main("search", queries, ids=sample), "exact"),
        ("search, `rescore=False`", main("search", queries, rescore=False), "scan"),
        ("search, `rescore=False`, KSpH", ksph("search", queries, rescore=False), "scan"),
        ("search, one query", main("search", one), "exact 1"),
        ("search, one query and label", main("search", one, labels=[3]), "exact 1"),
        ("search, `where=`", main("search", queries, where="price < 0.1"), "exact"),
        ("search, one query and `where=`", main("search", one, where="price < 0.1"), "exact 1"),
        ("count_rows, `where=`", main("count_rows", where="price < 0.1"), "map"),
        ("to_arrow", main("to_arrow"), "codes"),
        ("search_codes, `recall=0.95`", main("search_codes", codes, recall=0.95), "scan"),
        ("search_ids, one id", main("search_ids", sample[:1]), "exact 1"),
        ("search_codes, 1,000", main("search_codes", codes), "scan"),
        ("search_codes, one", main("search_codes", codes[:1]), "scan 1"),
        ("within, 1,000", main("within", codes, 15), "ranges"),
        ("within, one", main("within", codes[:1], 15), "ranges 1"),
        ("duplicates, radius 15", main("duplicates", 15), "pairs"),
        ("duplicates", main("duplicates"), "graph"),
        ("plan_deduplication", main(sh.plan_deduplication), "graph"),
        ("copies_of, 1,000", main("copies_of", queries), "exact"),
        ("evaluate, 100 queries", main(sh.evaluate, inputs["few"], inputs["few-labels"]), "exact 100"),
        ("explain_bits", ksph(sh.explain_bits), "project"),
        ("add one row, commit", bind_write(lambda writer: writer.add(one, [f"{next(_counter)}"])), "sync"),
        ("extend 1,000 single rows, commit", bind_write(stream_rows), "sync"),
        (
            "update 100 rows, commit",
            bind_write(lambda w: w.update(sample, columns={"price": [1.0] * len(sample)})),
            "sync",
        ),
        ("delete one id, commit", bind_write(lambda w: w.delete([Inputs.format_id(next(_counter))])), "sync"),
        ("delete one id, compact", bind_write(compact), "copy"),
        ("verify", main("verify"), "read"),
        ("export", main(lambda index: sh.export(index, inputs.create_path(".npz"))), "codes"),
        ("export to Parquet", main(lambda index: sh.export(index, inputs.create_path(".parquet"))), "copy"),
        ("refit", lambda: partial(sh.refit, inputs.copy_index()), "itq+build"),
        ("ingest", lambda: lambda: sh.ingest(inputs.create_path(".zarr"), rows), "copy"),
    ]
    if inputs.rows <= PHOTO_COUNT:
        photos, photo_paths = (
            partial(bind_method, "photos.idx"),
            sorted((directory / "photos").rglob("*.jpg")),
        )

        def write_page(index):
            sh.search_page(
                inputs.create_path(".html"), index, index.search_ids(list(map(str, photo_paths[:100])))
            )

        cases += [
            (
                "build_photos",
                lambda: (
                    lambda: sh.build_photos(
                        inputs.create_path(), photo_paths[0].parents[2], encoder=MeanColor()
                    )
                ),
                "decode",
            ),
            ("embed", photos(sh.embed, photo_paths, encoder=MeanColor()), "decode"),
            ("sync, nothing new", photos(sh.sync), "decode"),
            ("search_page, 100 queries", photos(write_page), "decode"),
        ]
    return [
        (name, prepare, [baselines_by_name[part] for part in parts.split("+")])
        for name, prepare, parts in cases
    ]


def list_commands(inputs):
    """(arguments, the parts of its baseline), to run in order. Each baseline includes a bare process."""
    baselines_by_name = create_baselines(inputs)
    cases = [
        ("--help", ""),
        ("fit cli.model rows.npy", "itq"),
        ("build cli.idx rows.npy --ids ids.txt --labels labels.npy", "itq+build"),
        ("info cli.idx", ""),
        ("search cli.idx one.npy", ""),
        ("search cli.idx queries.npy", "exact"),
        (f"search cli.idx --id {Inputs.format_id(7)}", ""),
        ("evaluate cli.idx few.npy --labels few-labels.npy", "exact 100"),
        ("duplicates cli.idx --radius 15", "pairs"),
        ("duplicates cli.idx queries.npy", "exact"),
        ("bits ksph.idx 0 1", "project"),
        ("list cli.idx", ""),
        ("add cli.idx queries.npy --ids new.txt", ""),
        ("delete cli.idx --ids some.txt", ""),
        ("compact cli.idx", "copy"),
        ("verify cli.idx", "read"),
        ("export cli.idx cli.npz", "codes"),
        ("refit cli.idx", "itq+build"),
        ("ingest cli.zarr rows.npy", "copy"),
    ]
    cases += [("sync photos.idx", "")] * (inputs.rows <= PHOTO_COUNT)
    return [
        (arguments, [baselines_by_name[part] for part in ["process", *parts.split("+")] if part])
        for arguments, parts in cases
    ]
