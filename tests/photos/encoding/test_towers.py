"""Each family of encoders against its library's reference call."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_sample_images
from support.checkpoints import TINY_LAYERS, TINY_VISION, compute_cosines, compute_features, save_checkpoint
from support.photos import build_library_index, save_image

import streamhash as sh
from streamhash.photos.encoding.loading import load_recorded_encoder
from streamhash.photos.encoding.pipeline import encode_texts

DINOV2 = "facebook/dinov2-small"
TEXTS = ["a b c a b", "c"]


@pytest.fixture
def paths(tmp_path):
    photographs = map(Image.fromarray, load_sample_images().images)
    return [save_image(image, tmp_path / f"photos/{number}.png") for number, image in enumerate(photographs)]


def run_reference(directory, paths, **options):
    pixels = transformers.AutoImageProcessor.from_pretrained(directory)(
        list(map(Image.open, paths)), return_tensors="pt"
    )
    with torch.no_grad():
        return transformers.AutoModel.from_pretrained(directory, **options)(**pixels)


def load_format_1_encoder(directory):
    record = {key: sh.load_encoder(directory).record()[key] for key in ("name", "revision", "digest")}
    return load_recorded_encoder(record, None, directory)


def test_dinov2_equals_the_reference_at_every_cpu_precision(paths):
    encoder = sh.load_encoder(DINOV2, device="cpu")
    expected = run_reference(encoder._checkpoint.directory, paths).pooler_output

    for precision, min_cosine in [("float32", 0.99999), ("int8", 0.995)]:
        features = compute_features(paths, sh.load_encoder(encoder, precision=precision))
        assert compute_cosines(features, expected).min() > min_cosine


def test_index_built_in_int8_is_searched_in_float32_at_its_pinned_revision(tmp_path, paths):
    index = build_library_index(tmp_path, encoder=sh.load_encoder(DINOV2, device="cpu", precision="int8"))
    copy_path = save_image(Image.open(paths[1]).reduce(2), tmp_path / "copy.jpg", quality=60)

    encoder = sh.load_encoder(DINOV2, device="cpu", precision="float32")
    hits = index.search(sh.embed(index, [paths[1], copy_path], encoder=encoder))

    assert hits.ids[:, 0].tolist() == [paths[1]] * 2
    assert hits.distances[0, 0] < 0.005 < hits.distances[1, 0] < 0.2 < 0.6 < hits.distances[1, 1]
    assert len(index.user_metadata["photos"]["encoder"]["revision"]) == 40


def test_convnext_preprocessing_equals_the_reference_except_in_format_1(tmp_path, paths):
    torch.manual_seed(0)
    model = transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    )
    preprocessing = {"image_processor_type": "ConvNextImageProcessor", "size": 224, "crop_pct": 0.875}
    directory = save_checkpoint(model, tmp_path / "resnet", preprocessing)
    expected = torch.nn.functional.normalize(run_reference(directory, paths).pooler_output.flatten(1))

    encoder = sh.load_encoder(directory, device="cpu", precision="float32")

    np.testing.assert_allclose(compute_features(paths, encoder), expected, atol=1e-5)
    assert encoder.load_image_tower().preprocessing.geometry[:3] == (256, True, 224)
    assert load_format_1_encoder(directory).side == 224


@pytest.mark.parametrize("family", ["ViTMAE", "ViT"])
def test_model_with_random_parts_gives_the_unmasked_class_token(tmp_path, paths, family):
    model_class = transformers.ViTMAEModel if family == "ViTMAE" else transformers.ViTForImageClassification
    model = model_class(model_class.config_class(**TINY_VISION, initializer_range=0.3))
    directory = save_checkpoint(model, tmp_path / "model")
    small_paths = [save_image(Image.open(paths[0]).resize((60, 40)), tmp_path / "small.png")]
    options = {"mask_ratio": 0.0} if family == "ViTMAE" else {}
    expected = run_reference(directory, small_paths, **options).last_hidden_state[:, 0]

    encoder = sh.load_encoder(directory, precision="float32")

    assert compute_cosines(compute_features(small_paths, encoder), expected) > 0.99999
    with pytest.raises(sh.InputError, match="does not encode text"):
        encode_texts(["a bus"], encoder)


def save_sentence_encoder(directory, pooling, dense_weight=None):
    """Write a checkpoint in sentence-transformers' layout. Returns the unpadded token states of TEXTS."""
    vocabulary = {
        token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abc"])
    }
    tokenizer = transformers.BertTokenizer(vocab=vocabulary)
    model = transformers.BertModel(transformers.BertConfig(**TINY_LAYERS, vocab_size=len(vocabulary))).eval()
    tokenizer.save_pretrained(directory)
    model.save_pretrained(directory)
    configs = {"1_Pooling": pooling}
    if dense_weight is not None:
        configs["2_Dense"] = {"bias": False, "activation_function": "torch.nn.modules.activation.Tanh"}
    for name, config in configs.items():
        (directory / name).mkdir()
        (directory / name / "config.json").write_text(json.dumps(config))
    if dense_weight is not None:
        save_file({"linear.weight": dense_weight}, directory / "2_Dense/model.safetensors")
    modules = [{"path": name, "type": f"sentence_transformers.models.{name[2:]}"} for name in configs]
    (directory / "modules.json").write_text(json.dumps(modules))
    with torch.no_grad():
        return [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode": "cls"}, lambda states: states[0]),
        ({"pooling_mode": "weightedmean"}, lambda states: torch.arange(1.0, len(states) + 1) @ states),
        ({"pooling_mode": ["lasttoken", "max"]}, lambda states: torch.cat([states[-1], states.amax(0)])),
    ],
)
def test_sentence_pooling_follows_the_configuration(tmp_path, pooling, pool):
    expected = torch.stack([pool(states) for states in save_sentence_encoder(tmp_path, pooling)])

    assert compute_cosines(encode_texts(TEXTS, sh.load_encoder(tmp_path)), expected).min() > 0.99999


def test_dense_layer_is_applied_except_in_format_1(tmp_path):
    weight = torch.randn(5, 16)
    all_states = save_sentence_encoder(tmp_path, {"pooling_mode": "mean"}, weight)
    means = torch.stack([states.mean(0) for states in all_states])

    features = encode_texts(TEXTS, sh.load_encoder(tmp_path))

    assert compute_cosines(features, torch.tanh(means @ weight.T)).min() > 0.99999
    assert compute_cosines(encode_texts(TEXTS, load_format_1_encoder(tmp_path)), means).min() > 0.99999
