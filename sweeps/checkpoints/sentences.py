"""English text from templates."""

import random

from sweeps.cases.run import Row

NAMES = "Anna Peter Maria David Laura James Sarah Thomas Emma Robert Julia Daniel Alice Martin Helen Oscar".split()  # noqa: SIM905
CITIES = "Paris London Berlin Madrid Vienna Boston Dublin Tokyo Sydney Chicago Lisbon Cairo Oslo Denver".split()  # noqa: SIM905
GOODS = "apples books chairs lamps shirts cups pens boxes plates towels candles clocks maps bags".split()  # noqa: SIM905
NUMBERS = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
TOPICS = {
    "sport": ["the final match", "our goalkeeper", "the tennis coach", "that marathon", "the home team", "the referee"],
    "food": ["the tomato soup", "our dessert", "the fresh bread", "that pizza", "the fried rice", "the salad"],
    "music": ["the piano solo", "our choir", "the new album", "that jazz band", "the second song", "the violinist"],
    "travel": ["the night train", "our hotel", "the long flight", "that ferry", "the airport bus", "the cruise"],
}
OPINIONS = ["was great", "was a letdown", "surprised us", "got mixed reviews", "was the best part", "seemed fine"]
OPENINGS = ["", "", "Well ,", "Last week", "As you know ,", "I heard that", "It turns out that", "Once again"]
ENDINGS = ["", "", "today", "after all", "on the way back", "for a few days", "as planned"]
EVENTS = [
    "{name} moved to {city}",
    "{name} bought some {goods}",
    "we met {name} in {city}",
    "the {goods} were sent to {city}",
    "a letter from {city} reached {name}",
    "{city} was too cold for {name}",
    "nobody wanted to ask {name}",
    "the shop in {city} ran out of {goods}",
]
ORDERS = [
    "Send {number} {goods} to {name} in {city}.",
    "{name} from {city} wants {number} {goods}.",
    "We owe {name} in {city} {number} {goods}.",
    "In {city}, {name} needs {number} {goods}.",
]
REQUESTS = ["Send {number} {goods} to {name}.", "{name} wants {number} {goods}.", "Buy {number} {goods} in {city}."]
TAGS = ["O", "B-PER", "B-LOC"]


def _slots(rng: random.Random) -> dict[str, str]:
    choices = {"name": NAMES, "city": CITIES, "goods": GOODS, "number": NUMBERS}
    return {slot: rng.choice(values) for slot, values in choices.items()}


def review(rng: random.Random) -> Row:
    topic = rng.randrange(len(TOPICS))
    subject, verb = rng.choice(list(TOPICS.values())[topic]), rng.choice(["said", "thinks", "wrote that"])
    return {"text": f"{rng.choice(NAMES)} {verb} {subject} {rng.choice(OPINIONS)}.", "target": topic}


def event(rng: random.Random) -> Row:
    """The target has a tag for each word. Openings of several lengths keep position from giving it away."""
    words = f"{rng.choice(OPENINGS)} {rng.choice(EVENTS).format(**_slots(rng))} {rng.choice(ENDINGS)} .".split()
    return {"text": " ".join(words), "target": [1 if word in NAMES else 2 if word in CITIES else 0 for word in words]}


def order(rng: random.Random) -> Row:
    slots = _slots(rng)
    return {"text": rng.choice(ORDERS).format(**slots), "target": "{city}: {goods} for {name}".format(**slots)}


def request(rng: random.Random) -> Row:
    """Short enough to say in under three seconds."""
    text = rng.choice(REQUESTS).format(**_slots(rng))
    return {"text": text, "target": text}
