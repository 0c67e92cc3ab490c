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
    """The split that is named like "train", or else the first. The others are held out."""
    return next((index for index, name in enumerate(splits) if "train" in name.lower()), 0)
