"""A stream that is interrupted and resumes exactly once, then upserts, deletes, filters and compacts.

The rows are the 1,797 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, 1998).
"""

import tempfile
from contextlib import suppress
from pathlib import Path

from sklearn.datasets import load_digits

import streamhash as sh

images, digits = load_digits(return_X_y=True)
names = [f"scan-{row:04}.png" for row in range(len(images))]
BATCH = 200


def ingest(path, fail_at=None):
    with sh.open(path).writer() as writer:
        for start in range(writer.checkpoint or 0, len(images), BATCH):
            rows = slice(start, start + BATCH)
            writer.add(images[rows], ids=names[rows], labels=digits[rows])
            if start == fail_at:
                raise ConnectionError("the feed went away")
            writer.commit(checkpoint=rows.stop)


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "digits.idx")
    index = sh.create(path, sh.fit_itq(images[:500], bits=64))

    with suppress(ConnectionError):
        ingest(path, fail_at=1000)
    index.refresh()
    print(f"Interrupted with {len(index)} rows, at checkpoint {index.checkpoint}")

    ingest(path)
    print(f"This reader still has its {len(index)} rows")
    index.refresh()
    print(f"After a refresh it has {len(index)}")

    query = images[3]
    print("Nearest to", names[3], "are", index.search(query, k=3).ids[0].tolist())
    print("The nearest eights are", index.search(query, k=3, labels=[8]).ids[0].tolist())

    with index.writer() as writer:
        writer.add(query, ids=[names[0]], labels=[3])  # a known id is replaced
        writer.delete([names[3]])
        writer.compact()
    index.verify()
    print("After a replace and a delete:", index.search(query, k=3).ids[0].tolist())
