"""Photos on a CPU: build speed against transformers, decoding, sync, and retrieval quality.

python -m tools.benchmarks photos BENCHMARK DIRECTORY [--encoder NAME] [--count N]

build      DIRECTORY has JPEGs
large      DIRECTORY has JPEGs of 12 megapixels or more
sync       DIRECTORY is created on the first run, and kept
retrieval  DIRECTORY is openclipart's png directory
"""

import argparse
import logging
import os
import random
import shutil
import subprocess
import sys
import tempfile
from itertools import batched, count
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import streamhash as sh
from streamhash.limits import MAX_PIXELS
from streamhash.photos.decode import load_pillow
from streamhash.photos.encoder import DEFAULT_ENCODER
from streamhash.photos.walk import read_caption
from tools.benchmarks.measure import measure_paired, measure_seconds, print_row

TOPICS = ("animals", "buildings", "food", "plants", "tools", "transportation")
PLAIN_WALK = """
import os
def sum_sizes(root):
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(root) for name in names)
    return sum(os.stat(path).st_size for path in paths)
"""


def load_reference(encoder):
    """Return a function that encodes files with stock transformers in float32."""
    import torch
    import transformers

    options = {"revision": encoder.revision} if encoder.revision else {}
    model = transformers.AutoModel.from_pretrained(encoder.name, dtype=torch.float32, **options)
    processor = transformers.AutoImageProcessor.from_pretrained(encoder.name, **options)
    forward = getattr(model, "get_image_features", model)

    @torch.inference_mode()
    def encode_files(paths, batch_size):
        features = []
        for batch in batched(paths, batch_size):
            inputs = processor([Image.open(path).convert("RGB") for path in batch], return_tensors="pt")
            features.append(forward(**inputs).pooler_output.flatten(1))
        return torch.nn.functional.normalize(torch.cat(features)).numpy()

    return encode_files


def compare_build(directory, encoder, encode_files, batch_size, round_count):
    """Time a whole build against the reference in alternation, with both models already loaded."""
    paths = sorted(map(str, directory.iterdir()))
    index_paths = (directory.with_name(f"{directory.name}-{number}.idx") for number in count())
    results = {}
    calls = [
        lambda: results.update(features=encode_files(paths, batch_size)),
        lambda: results.update(
            index=sh.build_photos(next(index_paths), directory, encoder=encoder, device="cpu")
        ),
    ]
    reference_seconds, seconds = np.min(
        [list(map(measure_seconds, calls)) for _ in range(round_count)], axis=0
    )
    cosines = np.sum(results["index"].get(paths).vectors * results["features"], axis=1)
    print_row(
        f"{len(paths)} {directory.name}",
        f"{len(paths) / seconds:.1f}",
        f"{len(paths) / reference_seconds:.1f}",
        f"{reference_seconds / seconds:.2f}x",
        f"{cosines.mean():.4f}, {cosines.min():.4f}",
    )


def prepare_comparison(arguments, paths, scratch):
    """Load and warm up both sides. Returns the encoder, the reference and its fastest batch size."""
    encoder = sh.load_encoder(arguments.encoder, device="cpu", precision=arguments.precision)
    encode_files = load_reference(encoder)
    encode_files(paths[:2], 2)
    sh.build_photos(scratch / "warm.idx", copy_files(paths[:2], scratch / "warm"), encoder=encoder)
    batch_size = min((4, 16), key=lambda size: measure_seconds(lambda: encode_files(paths[:16], size)))
    print(f"{encoder.name} in {encoder.load_image_tower().precision}; reference batches of {batch_size}")
    print_row("files", "build, photos/s", "transformers, photos/s", "ratio", "cosine: mean, min")
    return encoder, encode_files, batch_size


def copy_files(paths, directory):
    directory.mkdir()
    for path in paths:
        shutil.copy(path, directory)
    return directory


def benchmark_build(arguments, scratch):
    paths = sorted(arguments.directory.glob("*.jpg"))[: arguments.count or 96]
    comparison = prepare_comparison(arguments, paths, scratch)
    compare_build(copy_files(paths, scratch / "JPEG"), *comparison, arguments.rounds)


def benchmark_large_files(arguments, scratch):
    """4,000 x 3,000 crops of the JPEGs in a directory, as JPEG and as HEIC without a thumbnail."""
    load_pillow()
    originals = [
        path for path in sorted(arguments.directory.glob("*.jpg")) if min(Image.open(path).size) >= 3000
    ]
    formats = {"JPEG": {"quality": 90}, "HEIC": {"quality": 50, "enc_params": {"preset": "ultrafast"}}}
    for name, options in formats.items():
        (scratch / name).mkdir()
        for number, original in enumerate(originals[:2]):
            image = ImageOps.fit(Image.open(original), (4000, 3000), Image.Resampling.BILINEAR)
            image.save(path := scratch / name / f"{number}.{name.lower()}", **options)
            for copy_number in range(1, (arguments.count or 16) // 2):
                # Trailing padding gives each copy its own content hash, so that each is decoded.
                padding = (8 + copy_number).to_bytes(4) + b"free" + bytes(copy_number)
                path.with_stem(f"{number}-{copy_number}").write_bytes(path.read_bytes() + padding)
    comparison = prepare_comparison(arguments, sorted((scratch / "JPEG").iterdir())[:4], scratch)
    for name in formats:
        compare_build(scratch / name, *comparison, arguments.rounds)


class MeanColor(sh.Encoder):
    def encode_images(self, prepared):
        return np.stack([np.asarray(image).mean(axis=(0, 1)) for image in prepared])


def create_library(root, file_count):
    """One file in each album of 200 is a photo, and the rest are empty.

    A sync without changes compares only names, sizes and times, which the catalog has for both kinds.
    """
    for number in range(file_count):
        directory = root / str(2000 + number // 50_000) / f"album {number // 200}"
        if number % 200 == 0:
            directory.mkdir(parents=True)
            Image.new("RGB", (2, 2), number).save(directory / f"IMG_{number}.png")
        else:
            os.close(os.open(f"{directory}/IMG_{number}.jpg", os.O_CREAT))


def benchmark_sync(arguments, _):
    root, index_path = arguments.directory / "photos", arguments.directory / "photos.idx"
    if not index_path.exists():
        logging.getLogger("streamhash").setLevel(logging.ERROR)
        create_library(root, arguments.count or 1_000_000)
        sh.build_photos(index_path, root, encoder=MeanColor())
    commands = [
        ["-c", f"{PLAIN_WALK}sum_sizes({str(root)!r})"],
        ["-m", "streamhash", "sync", str(index_path)],
    ]
    calls = [
        lambda command=command: subprocess.run([sys.executable, *command], check=True, capture_output=True)
        for command in commands
    ]
    walk_seconds, seconds = measure_paired(calls, arguments.rounds)
    print_row("streamhash sync", "os.walk and os.stat", "ratio")
    print_row(f"{seconds:.2f} s", f"{walk_seconds:.2f} s", f"{seconds / walk_seconds:.2f}x")


def list_drawings(directory):
    Image.MAX_IMAGE_PIXELS = None  # only headers are read here
    paths = (path for topic in TOPICS for path in sorted((directory / topic).rglob("*.png")))
    return [path for path in paths if not path.is_symlink() and np.prod(Image.open(path).size) <= MAX_PIXELS]


def link_drawings(paths, directory, target_directory):
    links = [target_directory / path.relative_to(directory) for path in paths]
    for path, link in zip(paths, links, strict=True):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return list(map(str, links))


def benchmark_retrieval(arguments, scratch):
    """Find each drawing by its file name, and find drawings of the same topic by image."""
    paths_by_title = {read_caption(str(path)): path for path in list_drawings(arguments.directory)}
    titles = random.Random(0).sample(sorted(paths_by_title), arguments.count or 150)
    paths = [paths_by_title[title] for title in titles]
    ids = np.array(link_drawings(paths, arguments.directory, scratch / "art"))
    index = sh.build_photos(scratch / "art.idx", scratch / "art", encoder=arguments.encoder)
    topics = {photo_id: Path(photo_id).relative_to(scratch / "art").parts[0] for photo_id in ids}
    get_topics = np.vectorize(topics.get)
    neighbors = index.search_ids(ids.tolist(), k=6, recall=1).ids[:, 1:]
    print(f"by image: precision@5 {np.mean(get_topics(neighbors) == get_topics(ids)[:, None]):.2f}")
    if index.user_metadata["photos"]["encoder"]["encodes_text"]:
        is_match = index.search(sh.embed(index, text=titles), recall=1).ids == ids[:, None]
        print(f"by title: recall@1 {is_match[:, 0].mean():.2f}, recall@10 {is_match.any(axis=1).mean():.2f}")


def main():
    benchmarks = {
        "build": benchmark_build,
        "large": benchmark_large_files,
        "sync": benchmark_sync,
        "retrieval": benchmark_retrieval,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("directory", type=lambda text: Path(text).absolute())
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--count", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[arguments.benchmark](arguments, Path(scratch))


if __name__ == "__main__":
    main()
