"""Cross-modal search on scikit-learn's handwritten digits: find the bottom half of a digit from its top.

The two halves stand in for two views, such as the features of an image and of its caption.
"""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import streamhash as sh

pixels, digits = load_digits(return_X_y=True)
top, bottom = pixels[:, :32], pixels[:, 32:]
train, stored, asked = np.split(np.random.default_rng(0).permutation(len(digits)), [1000, 1600])

model = sh.fit_mesh({"top": top[train], "bottom": bottom[train]}, digits[train], bits=32)

with tempfile.TemporaryDirectory() as folder:
    index = sh.create(Path(folder, "digits.idx"), model)
    with index.writer() as writer:  # the new items bring one view and no labels
        writer.add({"bottom": bottom[stored]}, ids=stored)

    hits = index.search({"top": top[asked]}, k=10)
    for digit, found in zip(digits[asked[:5]], digits[hits.ids[:5]], strict=True):
        print(f"The top of a {digit} finds the bottoms of {found}")
    print(
        f"Precision of the first ten: {np.mean(digits[hits.ids] == digits[asked, None]):.2f} (chance is 0.10)"
    )
    print("The label 7 finds", digits[index.search({"labels": [7]}, k=10).ids[0]])
