import ast
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.photos import Pixels, create_image, create_library

from streamhash import InputError
from streamhash.photos.encoding.backend import Backend, Photo
from streamhash.photos.encoding.pipeline import encode_photos, read_photos


def run_pipeline(paths, encoder):
    return list(encode_photos(read_photos(Photo(path) for path in paths), lambda: encoder, 2))


def test_failed_photo_does_not_affect_its_batch(tmp_path):
    paths = create_library(tmp_path, 20)
    os.truncate(paths[1], 200)
    os.truncate(paths[4], 0)
    os.remove(paths[17])

    photos = run_pipeline(paths, Pixels())

    reasons = {index: photo.error.reason.split()[0] for index, photo in enumerate(photos) if photo.error}
    assert reasons == {1: "damaged:", 4: "empty,", 17: "unreadable:"}
    for path, photo in zip(paths, photos, strict=True):
        np.testing.assert_array_equal(photo.features, run_pipeline([path], Pixels())[0].features)


def test_decoding_overlaps_with_a_user_encoder_on_the_calling_thread():
    decoded = threading.Semaphore(0)
    photo_count = 2 * Backend.batch_size

    class Blocking(Pixels):
        def prepare(self, image):
            decoded.release()
            return super().prepare(image)

        def encode_images(self, prepared):
            assert threading.current_thread() is threading.main_thread()
            if not self.count:
                assert all(decoded.acquire(timeout=30) for _ in range(photo_count))
            return super().encode_images(prepared)

    photos = [Photo("image", content=create_image(0)) for _ in range(photo_count)]

    assert len(list(encode_photos(photos, Blocking, 2))) == photo_count


def test_encoder_that_drops_a_row_is_refused(tmp_path):
    class Dropping(Pixels):
        def encode_images(self, prepared):
            return np.stack(prepared[1:])

    with pytest.raises(InputError, match=r"one row .* shape \(1, 48\)"):
        run_pipeline(create_library(tmp_path, 2), Dropping())


def test_pipeline_imports_run_on_python_3_12():
    script = (
        "import sys, streamhash.photos.encoding.pipeline, streamhash.photos.encoding.loading\n"
        "assert not {'dask', 'numba', 'zarr'} & set(sys.modules)\n"
        "print(*(m.__file__ for name, m in sys.modules.items() if name.startswith('streamhash')), sep='\\n')"
    )
    paths = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()

    for path in paths:
        source = Path(path).read_text()
        ast.parse(source, path, feature_version=(3, 12))
        assert "TYPE_CHECKING" not in source or "import annotations" in source or path.endswith("__init__.py")
