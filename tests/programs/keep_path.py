"""A transform that stores what it is given of the row."""


def with_copy(sample):
    return sample | {"seen": [sample["path"], sample.get("poster")]}
