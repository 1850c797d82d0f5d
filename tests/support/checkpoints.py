"""Tiny transformers checkpoints with random weights, and a shortcut through the photo pipeline."""

import json
import string

import numpy as np
import torch
import transformers

from streamhash.photos.encoding.backend import Photo
from streamhash.photos.encoding.pipeline import encode_photos

TINY_LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY_VISION = TINY_LAYERS | {"image_size": 32, "patch_size": 8}
CLIP_PREPROCESSING = {
    "image_processor_type": "CLIPImageProcessor",
    "size": {"shortest_edge": 32},
    "crop_size": {"height": 32, "width": 32},
}


def save_checkpoint(model, directory, preprocessing=CLIP_PREPROCESSING):
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return directory


def save_tiny_clip(directory, seed=0):
    torch.manual_seed(seed)
    letters = (letter + suffix for letter in string.ascii_lowercase for suffix in ("", "</w>"))
    vocabulary = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    text_config = {
        "vocab_size": len(vocabulary),
        "max_position_embeddings": 24,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    config = transformers.CLIPConfig(
        text_config=TINY_LAYERS | text_config, vision_config=TINY_VISION, projection_dim=12
    )
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    return save_checkpoint(transformers.CLIPModel(config), directory)


def compute_features(paths, encoder):
    photos = encode_photos((Photo(path) for path in paths), lambda: encoder, 2)
    return np.stack([photo.features for photo in photos])


def compute_cosines(first, second):
    return torch.cosine_similarity(torch.as_tensor(first), torch.as_tensor(second)).numpy()
