"""What `audit` takes, and what it checks.

listings   splits in every form, as listings
columns    which columns hold relations, times and users
"""

from typing import Literal

# What an audit counts. Each is also the name of the frame that lists the offenders.
AuditCheck = Literal[
    "conflicts",
    "exposed",
    "false_negatives",
    "unassigned",
    "reversed",
    "shared_negatives",
    "shared_pairs",
    "reversed_pairs",
    "implied",
    "symmetric",
    "older",
    "older_for_user",
    "cold",
]


def training_split(splits: list[str]) -> int:
    """The split that is named most like "train", or else the first. The others are held out.

    >>> training_split(["test", "pretrain", "train"])
    2
    """
    alike = sorted(named_like_train(splits), key=lambda name: (name != "train", len(name)))
    return splits.index(alike[0]) if alike else 0


def named_like_train(splits: list[str]) -> list[str]:
    return [name for name in splits if "train" in name.lower()]
