"""Pair precision and recall of `index.duplicates()` on altered images, beside perceptual hashes.

Every threshold, ours included, is chosen on the "tune" split. The peers are scored on the pairs within their
threshold, and streamhash on all pairs within a group. imagededup is included if it is installed.
"""

import argparse
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path

import imagehash
import numpy as np
from PIL import Image

import streamhash as sh
from tools.benchmarks.altered_images import ALTERATIONS, DOMAINS, SPLITS, write_image_set
from tools.benchmarks.measure import measure_seconds, print_row


def open_index(work_directory, domain, split):
    image_directory = work_directory / f"{domain}-{split}"
    if not image_directory.exists():
        write_image_set(image_directory, domain, split)
    path = work_directory / f"{domain}-{split}.idx"
    return sh.open(path) if path.exists() else sh.build(path, image_directory)


def compute_hash_distances(hex_hashes):
    hashes = np.array([int(text, 16) for text in hex_hashes], np.uint64)
    return np.bitwise_count(hashes[:, None] ^ hashes)


def compute_peer_distances(index, paths):
    """Return the matrix of pairwise distances under each peer."""
    vectors = index.get(paths).vectors
    distances = {
        "one threshold on the embedding": 1 - vectors @ vectors.T,
        "pHash (ImageHash)": compute_hash_distances(str(imagehash.phash(Image.open(path))) for path in paths),
    }
    if find_spec("imagededup"):
        from imagededup.methods import DHash, PHash

        for method in (PHash, DHash):
            hashes = map(method(verbose=False).encode_image, paths)
            distances[f"imagededup {method.__name__}"] = compute_hash_distances(hashes)
    return distances


def convert_groups_to_matrix(groups, paths):
    is_pair = np.zeros((len(paths), len(paths)), bool)
    for group in groups:
        for first, second in combinations(map(paths.index, group), 2):
            is_pair[first, second] = is_pair[second, first] = True
    return is_pair


def parse_names(paths):
    """Return the source and the alteration of each file."""
    return np.array([Path(path).stem.split("-") for path in paths]).T


def compute_scores(is_pair, paths):
    """Return the precision and the recall over all pairs."""
    sources, _ = parse_names(paths)
    upper = np.triu_indices(len(paths), 1)
    actual, expected = is_pair[upper], (sources[:, None] == sources)[upper]
    return (actual & expected).sum() / max(1, actual.sum()), (actual & expected).sum() / expected.sum()


def compute_alteration_recalls(is_pair, paths):
    """Return the fraction of each alteration that is paired with its original."""
    sources, alterations = parse_names(paths)
    is_found = (is_pair & (sources[:, None] == sources) & (alterations == "original")).any(axis=1)
    return {name: is_found[alterations == name].mean() for name in ALTERATIONS}


def choose_threshold(distances, paths):
    def compute_f1(threshold):
        precision, recall = compute_scores(distances <= threshold, paths)
        return 2 * precision * recall / max(precision + recall, 1e-9)

    return max(np.linspace(0, np.median(distances), 100), key=compute_f1)


def report_domain(work_directory, domain, split):
    indexes = {name: open_index(work_directory, domain, name) for name in dict.fromkeys(["tune", split])}
    paths = {name: index.to_arrow(columns=[])["id"].to_pylist() for name, index in indexes.items()}
    peers = {name: compute_peer_distances(index, paths[name]) for name, index in indexes.items()}
    index = indexes[split]
    plan = sh.plan_deduplication(index, "largest").group_by("group").aggregate([("id", "list")])
    results = {
        "duplicates()": convert_groups_to_matrix(index.duplicates(), paths[split]),
        'plan_deduplication(keep="largest")': convert_groups_to_matrix(
            plan["id_list"].to_pylist(), paths[split]
        ),
    }
    for method, distances in peers[split].items():
        results[method] = distances <= choose_threshold(peers["tune"][method], paths["tune"])

    seconds = measure_seconds(index.duplicates)
    print(f"\n{domain}, {split}: {len(index):,} images; duplicates() takes {seconds:.1f} s")
    print_row("method", "precision", "recall", *ALTERATIONS)
    for method, is_pair in results.items():
        scores = (f"{score:.3f}" for score in compute_scores(is_pair, paths[split]))
        recalls = compute_alteration_recalls(is_pair, paths[split]).values()
        print_row(method, *scores, *(f"{recall:.2f}" for recall in recalls))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="keeps the images and their indexes between runs")
    parser.add_argument("--domains", nargs="+", choices=DOMAINS, default=DOMAINS)
    parser.add_argument("--split", choices=SPLITS, default="test")
    options = parser.parse_args()
    for domain in options.domains:
        report_domain(options.work_directory, domain, options.split)


if __name__ == "__main__":
    main()
