"""Index scikit-learn's 8 x 8 images of handwritten digits, and find the look-alikes of new ones.

The images are the UCI optical digits of E. Alpaydin and C. Kaynak.
"""

import tempfile
from pathlib import Path

import numpy as np
import zarr
from sklearn.datasets import load_digits

import streamhash as sh

SHADES = np.array(list(" .:-=+*#%"))


def draw(images: np.ndarray) -> str:
    shades = SHADES[images.astype(int).reshape(-1, 8, 8) // 2]
    return "\n".join("   ".join("".join(image[line]) for image in shades) for line in range(8))


pixels, digits = load_digits(return_X_y=True)
queries, stored = pixels[:100], pixels[100:]

with tempfile.TemporaryDirectory() as folder:
    zarr.save_array(Path(folder, "features.zarr"), stored)
    index = sh.build(Path(folder, "digits.idx"), Path(folder, "features.zarr"), metric="cosine")
    hits = index.search(queries, k=5)

print(f"Indexed {len(index):,} images. A query, then its five nearest:\n")
print(draw(np.vstack([queries[2], stored[hits.ids[2]]])))
same = digits[100:][hits.ids] == digits[:100, None]
print(f"\n{same.mean():.0%} of the hits of {len(queries)} queries show the query's digit.")
