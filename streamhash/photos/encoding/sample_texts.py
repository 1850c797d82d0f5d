"""Typical text queries, on which an index of a joint encoder calibrates its search.

Text embeddings lie far from all image embeddings, so stored rows are no model of them.
"""

import random

_SUBJECTS = """
dog, cat, bird, horse, cow, sheep, fish, butterfly, elephant, lion, bear, duck, rabbit, spider, deer, baby,
child, woman, man, family, crowd, bride, musician, cyclist, chef, teacher, runner, couple, grandmother, car,
bus, train, boat, airplane, bicycle, truck, motorcycle, tractor, house, church, bridge, castle, tower, tent,
tree, flower, leaf, mushroom, rock, waterfall, mountain, lake, river, cloud, rainbow, moon, wave, glacier,
volcano, cake, pizza, salad, sandwich, apple, cup of coffee, bottle of wine, loaf of bread, chair, table,
sofa, bed, lamp, window, door, clock, book, laptop, phone, camera, guitar, piano, ball, toy, shoe, dress,
hat, bag, watch, umbrella, sign, map, receipt, poster, chart, logo, screenshot, statue, painting, pattern,
fence, road, staircase, fire
"""
_ADJECTIVES = """
red, blue, green, yellow, black, white, orange, purple, small, large, old, modern, colorful, dark, bright,
wet, shiny, wooden, blurry, beautiful
"""
_SETTINGS = """
on the beach, in the snow, in a forest, at night, at sunset, in the rain, in a kitchen, in a city street,
in a garden, on a table, in the desert, by the sea, at a party, in a field, in an office, in autumn,
under water, on a white background, in the fog, at a market, seen from above, in a museum, on a hill,
in a living room
"""
_TEMPLATES = (
    "{subject}",
    "{adjective} {subject}",
    "a photo of a {subject}",
    "a {adjective} {subject} {setting}",
    "{subject} {setting}",
    "a {subject} and a {other} {setting}",
    "close-up of a {adjective} {subject}",
    "a drawing of a {subject} next to a {other}",
)


def generate_sample_texts(count: int) -> list[str]:
    """Return `count` distinct queries, the same in every call."""
    generator = random.Random(0)
    subjects, adjectives, settings = (
        [word.strip() for word in words.split(",")] for words in (_SUBJECTS, _ADJECTIVES, _SETTINGS)
    )
    texts: dict[str, None] = {}
    while len(texts) < count:
        subject, other = generator.sample(subjects, 2)
        words = {"adjective": generator.choice(adjectives), "setting": generator.choice(settings)}
        texts[generator.choice(_TEMPLATES).format(subject=subject, other=other, **words)] = None
    return list(texts)
