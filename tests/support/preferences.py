"""Small files of pairs and labelled examples, of unequal lengths, and a way to train on them."""

import numpy as np

import tiny

WORDS = ["red", "green", "blue", "yellow", "ochre"]


def _text(rng, most_words):
    return " ".join(rng.choice(WORDS, rng.integers(1, most_words + 1)))


def pairs(count, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"prompt": _text(rng, 4), "chosen": _text(rng, 3) + "!", "rejected": _text(rng, 5) + "?"} for _ in range(count)
    ]


def labelled_answers(count, seed=0):
    rows = []
    for number, pair in enumerate(pairs(count, seed)):
        is_good = number % 3 > 0
        rows.append(
            {"prompt": pair["prompt"], "completion": pair["chosen" if is_good else "rejected"], "label": is_good}
        )
    return rows


def labelled_texts(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{"text": f"{_text(rng, 6)} {WORDS[number % 3]}", "label": WORDS[number % 3]} for number in range(count)]


ROWS = {"sft": tiny.chats, "distill": tiny.chats, "kto": labelled_answers, "classify": labelled_texts}


def write(path, objective, count, seed=0):
    """A file that suits the objective."""
    return tiny.write_rows(path, ROWS.get(objective, pairs)(count, seed))
