"""Generated text, for trying a recipe with no data: short stories from a template.

A model can learn its grammar, which tools go with which trade, and the order of a day.
"""

import random
from pathlib import Path

_DOCUMENTS = 3000
_PEOPLE = {
    "she": ("Ada", "Bruna", "Chiara", "Dilys", "Esi", "Freya", "Gita", "Hana"),
    "he": ("Ivo", "Jonas", "Kofi", "Luis", "Milan", "Nuno", "Omar", "Piet"),
}
_TRADES = (
    ("baker", "bakery", "flour", "oven", "loaves"),
    ("potter", "studio", "clay", "kiln", "bowls"),
    ("weaver", "mill", "wool", "loom", "blankets"),
    ("smith", "forge", "iron", "anvil", "nails"),
    ("printer", "shop", "paper", "press", "posters"),
    ("joiner", "shed", "oak", "lathe", "chairs"),
)
_TOWNS = ("Ashby", "Brill", "Corfe", "Deal", "Ely", "Frome", "Goole", "Hythe")
_QUALITIES = ("fine", "plain", "heavy", "small", "large", "costly", "cheap", "handsome")
_NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "twelve")
_DAY = (
    ("{name} is a {trade} who lives in {town}.", "In {town} there lives a {trade} called {name}."),
    ("At dawn {they} walks to the {place}.", "Early in the morning {name} opens the {place}."),
    ("First {they} fetches some {stuff}.", "The work begins with a load of {quality} {stuff}."),
    ("Then {name} takes the {stuff} to the {tool}.", "Next {they} gets the {tool} ready."),
    ("By noon {they} has made {number} {goods}.", "At midday {number} {quality} {goods} are done."),
    ("Later {they} sells the {goods} in {town}.", "In the afternoon a trader buys the {goods}."),
    ("At dusk the {trade} cleans the {tool}.", "When evening comes {name} shuts the {place}."),
    ("At last {name} goes home to sleep.", "That night {they} dreams of {number} {goods}."),
)


def write_sample(file: Path) -> None:
    rng = random.Random(0)
    file.write_text("\n\n".join(_document(rng) for _ in range(_DOCUMENTS)), encoding="utf-8")


def _document(rng: random.Random) -> str:
    they = rng.choice(list(_PEOPLE))
    fillers = dict(
        zip(("trade", "place", "stuff", "tool", "goods"), rng.choice(_TRADES), strict=True),
        they=they,
        name=rng.choice(_PEOPLE[they]),
        town=rng.choice(_TOWNS),
        quality=rng.choice(_QUALITIES),
        number=rng.choice(_NUMBERS),
    )
    return " ".join(rng.choice(wordings).format(**fillers) for wordings in _DAY)
